"""What kerasdebug uses of LiteRT's private attributes."""

from typing import Any


def operators_of(interpreter: Any) -> list[dict[str, Any]]:
    """Return each operator's `op_name`, `inputs` and `outputs`. A delegate's parts come last."""
    return list(interpreter._get_ops_details())


def quantizer() -> tuple[Any, str]:
    """Return the module and the name of the function that quantizes a calibrated model.

    It takes `denylisted_nodes`, which the converter has no setting for. The public
    `QuantizationDebugger` does, but quantizes the model three times to get there.
    """
    from tensorflow.lite.python import lite

    return lite, "_mlir_quantize"
