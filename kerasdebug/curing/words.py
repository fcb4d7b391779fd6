"""The targets that can be cured. Imports no Keras."""

from typing import Any

from kerasdebug.errors import UsageError
from kerasdebug.targets.runtimes.litert import CALIBRATED
from kerasdebug.targets.words import RUNTIMES, Words, is_model_path


def precision_words(target: Any, argument: str) -> Words:
    """Return a target's words, or raise unless keeping layers in float32 could change it."""
    is_words = isinstance(target, str) and not is_model_path(target)
    words = Words.parse(target, argument) if is_words else Words()
    is_16_bits = (words.precision or "").endswith("float16") and words.backend not in RUNTIMES
    if words.self_check or not (is_16_bits or words == Words(CALIBRATED)):
        shown = repr(target) if isinstance(target, str) else f"a {type(target).__name__}"
        raise UsageError(
            f"cure keeps layers in float32, so {argument} must be {CALIBRATED!r} or name a 16-bit "
            f"precision, as 'mixed_float16' and 'xla+mixed_bfloat16' do. It is {shown}, which "
            "compare can check."
        )
    return words
