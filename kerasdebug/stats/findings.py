"""What is wrong with a training run, in a form that a user can act on."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Finding:
    """One cause of trouble.

    Attributes:
        kind: A fixed word for the cause, such as "dead_units" or "nan_input".
        layer: The layer's path, or None if no layer is to blame.
        step: The first step at which it was seen.
        evidence: What was seen.
        advice: What to try.
        run: Its folder below the log directory.
        losses: For a NaN in `fit`, the last steps before it, as (step, the batch's loss) pairs.
    """

    kind: str
    layer: str | None
    step: int
    evidence: str
    advice: str
    run: str = ""
    losses: tuple[tuple[int, float], ...] = field(default=(), compare=False, repr=False)

    @property
    def message(self) -> str:
        """The evidence, and then the advice."""
        return f"{self.evidence} {self.advice}".strip()

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "message": self.message}

    def __str__(self) -> str:
        return f"step {self.step}: {self.message}"
