"""What a process and its worker tell each other."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Call, Plan, Slot
from kerasdebug.capture.subject import Subject
from kerasdebug.diff.records import Side

Token = int | bytes  # Names an array that the worker holds.
ROLE = "{role}"


@dataclass(frozen=True)
class Settings:
    """Keras's process-wide settings, which layers read as they run."""

    floatx: str
    epsilon: float
    image_data_format: str
    policy: str
    x64_mode: str | None

    @staticmethod
    def here() -> "Settings":
        config = keras.config
        # On TensorFlow the mode is no choice of the user's.
        is_chosen = hasattr(config, "x64_mode") and config.backend() != "tensorflow"
        return Settings(
            config.floatx(),
            config.epsilon(),
            config.image_data_format(),
            config.dtype_policy().name,
            config.x64_mode() if is_chosen else None,
        )

    def apply(self) -> None:
        config = keras.config
        config.set_floatx(self.floatx)
        config.set_epsilon(self.epsilon)
        config.set_image_data_format(self.image_data_format)
        config.set_dtype_policy(self.policy)
        if self.x64_mode and hasattr(config, "set_x64_mode"):
            with contextlib.suppress(ValueError):  # This backend, or this version, lacks it.
                config.set_x64_mode(self.x64_mode)


@dataclass(frozen=True)
class Way:
    """A `Setup` as it was asked for, with layers in place of their `id`."""

    device: str
    execution: str
    precision: str | None
    kept: tuple[Any, ...]


@dataclass(frozen=True)
class Description:
    side: Side
    float32_format: str


@dataclass(frozen=True)
class Job:
    """One pass, with tokens in place of tensors, and objects in place of their `id`.

    Attributes:
        way: How it runs.
        subject: Without its weights, variables and members.
        weights: Each variable, with its value.
        members: The layers and operations that have lasting names.
        plan: Without its guide.
        guide: The plan's, or None if it is the last one that was sent.
    """

    way: Way
    subject: Subject
    weights: list[tuple[Any, Token]]
    members: list[Any]
    plan: Plan
    guide: Mapping[str, Call] | None


@dataclass(frozen=True)
class Parcel:
    """A packed `Job`, the arrays that are new with their real dtypes, and those to let go of."""

    job: bytes
    arrays: Mapping[Token, tuple[Array, str]]
    stale: set[Token]


@dataclass(frozen=True)
class Outcome:
    """One pass, with nothing in it of the worker's backend or of the user's classes.

    Attributes:
        calls: An operation is its position among the known objects, or None.
        partial: The calls that lack their operation, or nests that hold more than plain values.
        values: With 16-bit floats widened.
        complaint: Why the pass didn't run as asked, with `ROLE` for the side's role.
    """

    calls: Mapping[str, Call]
    partial: set[str]
    values: Mapping[Slot, Array]
    complaint: str | None
