"""The health rules: pure functions of stored statistics, and the monitor that weighs them."""
