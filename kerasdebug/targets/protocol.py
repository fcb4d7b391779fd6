"""What the checker asks of a place where a model runs."""

from typing import Protocol

from kerasdebug.capture.calls import Plan, Trace
from kerasdebug.capture.subject import Subject
from kerasdebug.diff.records import Side


class Target(Protocol):
    """Runs passes. Rows and slots go by the reference's names, and values may be NumPy arrays."""

    @property
    def side(self) -> Side:
        """How it is named in reports."""

    @property
    def is_eager(self) -> bool:
        """Whether watching layers leaves the way that they run unchanged."""

    @property
    def float32_format(self) -> str:
        """What float32 arithmetic really is there: "float32" or "tf32"."""

    def run(self, subject: Subject, plan: Plan) -> Trace:
        """Make one pass, leaving the model as it was."""

    def in_float32(self) -> "Target":
        """The same place with no 16-bit layer, to tell lost precision from a wrong result."""

    def first_nonfinite_op(self, subject: Subject, plan: Plan) -> str | None:
        """The first operation of a pass that gives NaN or Inf, where that can be found."""

    def explain(self, subject: Subject, row: str, operation: object) -> str | None:
        """A known way in which this side's layer differs from the reference's `operation`."""
