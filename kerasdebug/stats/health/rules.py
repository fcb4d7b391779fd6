"""The table of health rules. A new one is a function and a line here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from kerasdebug.stats.health import activations, gradients, progress
from kerasdebug.stats.health.history import History, Signs
from kerasdebug.stats.snapshot import Snapshot


@dataclass(frozen=True)
class Rule:
    """One kind of finding.

    Attributes:
        look: Gives the signs at one step, or None if that step's numbers can't tell.
        patience: For how many steps a sign must last. A start is often odd for a while.
        explains: The kinds that may only be its effects, separated by spaces.
        at_the_end: When a sign is a finding at the end of a `fit` that is shorter than `patience`:
            "at once", "if it lasted" from the first step, or never.
    """

    kind: str
    look: Callable[[Snapshot, History], Signs | None]
    patience: int
    advice: str
    explains: str = ""
    at_the_end: Literal["at once", "if it lasted"] | None = None


# Two logged steps, at the default cadence.
PATIENCE = 100

_STALLED = "vanishing_gradients no_gradient stuck_weights small_updates"
_BLOWN = f"diverging_loss float16_range dead_units saturated_units {_STALLED}"

FIRST_NAN = Rule(
    "nan",
    progress.first_nan,
    0,
    "Check the data, each log, division and square root, and the learning rate. Logging every "
    "step shows more.",
)

# Causes come before their effects.
RULES = (
    Rule(
        "unreachable_labels",
        activations.unreachable_labels,
        0,
        "Scale the labels into that range, or take the activation off. Class numbers need a "
        "sparse loss, and a unit for each class.",
        f"large_updates {_BLOWN}",
    ),
    Rule(
        "unscaled_inputs",
        activations.unscaled_inputs,
        0,
        "Bring them near -1 to 1, for example with a Rescaling or Normalization layer.",
        "exploding_gradients large_updates diverging_loss float16_range dead_units "
        "saturated_units vanishing_gradients small_updates",
    ),
    Rule(
        "nan_gradient",
        progress.endless_overflow,
        2 * PATIENCE,
        "No loss scale cures that: look for a sqrt, norm, log or division at 0 in or after it.",
        _STALLED,
    ),
    Rule(
        "exploding_gradients",
        gradients.exploding_gradients,
        0,
        "Try a smaller initializer, normalization layers, or the optimizer's global_clipnorm.",
        f"large_updates {_BLOWN}",
    ),
    Rule(
        "large_updates",
        gradients.large_updates,
        PATIENCE,
        "Divide the learning rate by 10 or 100, or warm it up, since the loss has stopped falling.",
        _BLOWN,
        "if it lasted",
    ),
    Rule(
        "diverging_loss",
        progress.diverging_loss,
        PATIENCE // 2,
        "Lower the learning rate or clip the gradients, and check the loss's sign and the labels.",
        _BLOWN,
    ),
    Rule(
        "float16_range",
        activations.float16_range,
        0,
        "Normalize before that layer, give it dtype='float32', or use mixed_bfloat16.",
    ),
    Rule(
        "dead_units",
        activations.dead_units,
        PATIENCE,
        "Lower the learning rate, check the layer's bias and initializer, or use leaky_relu.",
        _STALLED,
        "at once",
    ),
    Rule(
        "saturated_units",
        activations.saturated_units,
        PATIENCE,
        "Try a smaller initializer, a normalization layer before it, or relu.",
        _STALLED,
        "if it lasted",
    ),
    Rule(
        "no_gradient",
        gradients.no_gradient,
        PATIENCE,
        "Look for a stop_gradient, rounding, argmax or unused output between it and the loss. If "
        "that is meant, set trainable=False.",
        at_the_end="if it lasted",
    ),
    Rule(
        "vanishing_gradients",
        gradients.vanishing_gradients,
        PATIENCE,
        "Try relu with he_normal, normalization layers, or residual connections.",
        "stuck_weights small_updates",
        "if it lasted",
    ),
    Rule(
        "small_updates",
        gradients.small_updates,
        PATIENCE,
        "Raise the learning rate, and check its schedule and any clipping.",
        "stuck_weights",
    ),
    Rule(
        "stuck_weights",
        gradients.stuck_weights,
        PATIENCE,
        "Check that an optimizer updates it, that no constraint resets it, and that it isn't "
        "stored in 16 bits, which round small updates away.",
    ),
    Rule(
        "waiting_for_data",
        progress.waiting_for_data,
        PATIENCE,
        "Prefetch, cache or parallelize the input pipeline, as with Dataset.prefetch or workers=.",
    ),
)

_NAN_PLACES = ("input", "labels", "weight", "forward", "loss", "gradient", "update")
# Every finding about a NaN, whether a rule or a replay made it.
NAN_KINDS = frozenset({"nan", "loss_scale", *(f"nan_{place}" for place in _NAN_PLACES)})
