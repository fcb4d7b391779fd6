"""A row that is at fault, with all that is needed to run it again."""

from dataclasses import dataclass

from kerasdebug.capture.calls import Call, Slot
from kerasdebug.checker.passes import Passes
from kerasdebug.diff.judging.gradient_evidence import GradientEvidence
from kerasdebug.diff.judging.gradients import GradientResult
from kerasdebug.diff.judging.outcomes import Outcome


@dataclass(frozen=True)
class FaultyCall:
    """One fault, during the check that found it.

    Attributes:
        passes: Those that ran the row: the model's, or those of a part of the training step.
        call_name: The call in them that computes the row.
        key: The tensor or the gradient at fault, if one is.
        gradient: What is known of the row's gradients, if the fault is in the backward pass.
    """

    passes: Passes
    call_name: str
    key: Slot | None
    gradient: GradientEvidence | None = None

    @staticmethod
    def of(
        passes: Passes, call_name: str, forward: Outcome, backward: GradientResult | None
    ) -> "FaultyCall | None":
        """Return a row's fault, if it has one. That of the forward pass comes first."""
        if forward.is_fault:
            return FaultyCall(passes, call_name, forward.key)
        if backward and backward.evidence:
            return FaultyCall(passes, call_name, backward.evidence.look.worst, backward.evidence)
        return None

    @property
    def call(self) -> Call:
        """The call, as the reference made it."""
        return self.passes.expected.calls[self.call_name]
