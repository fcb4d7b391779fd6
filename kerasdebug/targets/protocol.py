"""What the checker asks of a place where a model runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kerasdebug.capture.calls import Plan, Slot, Trace
from kerasdebug.capture.subject import Subject
from kerasdebug.diff.judging.arithmetic import PRODUCTS, Arithmetic, Product
from kerasdebug.diff.judging.questions import SelfCheck, StepKind
from kerasdebug.diff.records import Side
from kerasdebug.errors import is_out_of_memory


class SideLost(Exception):
    """A side can't go on with this check, whatever the layer. It may serve the next one."""


def ends_the_check(error: Exception) -> bool:
    """Whether an error says nothing about the layer that happened to be running."""
    return isinstance(error, SideLost) or is_out_of_memory(error)


@dataclass(frozen=True)
class OneSided:
    """A part of the training step that only one side has.

    Attributes:
        kind: "regularizer", "update" or "added loss".
        owner: The `id` of its weight, or the row that adds the loss.
        side: The side that has it.
    """

    kind: StepKind
    owner: int | str
    side: Literal["reference", "target"]


class Target(ABC):
    """Runs passes. Rows and slots go by the reference's names, and values may be NumPy arrays."""

    # Whether a pass can be given feeds. If not, the reference is fed this side's values.
    takes_feeds = True
    # Whether it only holds the results of passes that ran elsewhere, so no row can be run again.
    is_recorded = False
    # The one way in which it differs from the reference, if it is the model itself.
    self_check: SelfCheck | None = None

    @property
    @abstractmethod
    def side(self) -> Side:
        """How it is named in reports."""

    @property
    @abstractmethod
    def is_eager(self) -> bool:
        """Whether watching layers leaves the way that they run unchanged."""

    @property
    def is_on_cpu(self) -> bool:
        """Whether it runs in the host's memory, and not in an accelerator's."""
        return not self.takes_feeds or "+cpu" in self.side.words

    @property
    def arithmetic(self) -> Arithmetic:
        """The formats that it really computes float32 in."""
        return Arithmetic()

    @abstractmethod
    def run(self, subject: Subject, plan: Plan) -> Trace:
        """Make one pass, leaving the model as it was. The subject may be narrowed to one row."""

    @abstractmethod
    def in_float32(self) -> "Target":
        """The same place without 16-bit layers or TF32, to tell rounding from a wrong result."""

    def variable_dtypes(self) -> dict[int, str]:
        """The dtype of each variable that is stored in another one than its own, by its `id`."""
        return {}

    def require_really_ran(self, trace: Trace, role: str) -> None:  # noqa: B027
        """Raise if its device or dtype was ignored: it would show no difference, and prove nothing.

        `role` is "reference" or "target".
        """

    def first_nonfinite_op(self, subject: Subject, plan: Plan) -> str | None:
        """The first operation of a pass that gives NaN or Inf, where that can be found."""
        return None

    def products_in(self, subject: Subject, plan: Plan) -> frozenset[Product]:
        """The kinds of matrix product that a pass may compute."""
        return PRODUCTS

    def explain(self, subject: Subject, row: str, operation: object) -> str | None:
        """A known way in which this side's layer differs from the reference's `operation`."""
        return None

    def different_float_setting(
        self, subject: Subject, row: str, operation: object
    ) -> tuple[str, object, object] | None:
        """A setting such as a rate in which the layers differ: (name, reference's, this side's)."""
        return None

    def knows_gradient(self, slot: Slot) -> bool:
        """False if a recording can't tell the gradient at a slot, as for a weight it had frozen."""
        return True

    def one_sided_parts(self, subject: Subject) -> Sequence[OneSided]:
        """The parts of the step that a recording has and the live model lacks, or the reverse."""
        return ()

    def is_per_example(self, slot: Slot) -> bool:
        """False for a tensor without a batch axis, on a side that runs examples one by one."""
        return True

    def caveats(self) -> Sequence[str]:
        """What its last check leaves open, in sentences for the report."""
        return ()

    def close(self) -> None:  # noqa: B027
        """Free what garbage collection would free too late, such as a process."""


class TargetWrapper(Target):
    """Runs in another target's place, and is described as that one is."""

    _place: Target

    @property
    def side(self) -> Side:
        return self._place.side

    @property
    def is_eager(self) -> bool:
        return self._place.is_eager

    @property
    def arithmetic(self) -> Arithmetic:
        return self._place.arithmetic

    def variable_dtypes(self) -> dict[int, str]:
        return self._place.variable_dtypes()
