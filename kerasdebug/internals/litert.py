"""What kerasdebug uses of LiteRT's private attributes."""

from typing import Any


def operators_of(interpreter: Any) -> list[dict[str, Any]]:
    """Return each operator's `op_name`, `inputs` and `outputs`. A delegate's parts come last."""
    return list(interpreter._get_ops_details())
