"""The Keras callbacks: they choose the steps to check or log, and print what is found."""
