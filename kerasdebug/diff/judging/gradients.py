"""Decides the verdict of each row in the backward pass. docs/method.md explains the steps."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from kerasdebug.diff.judging import causes, gradient_causes
from kerasdebug.diff.judging.doubts import all_zeros
from kerasdebug.diff.judging.gradient_causes import Trials
from kerasdebug.diff.judging.gradient_evidence import GradientEvidence
from kerasdebug.diff.judging.limits import Limits
from kerasdebug.diff.judging.outcomes import OK, Outcome, RuleTable, unchecked
from kerasdebug.diff.judging.questions import Arrays, GradientRow, RerunFailed
from kerasdebug.diff.measure import rms_of
from kerasdebug.diff.records import FAULTS, Metrics

# Is given every row's upstream gradients, and the rows whose results are wanted. It yields each
# one's name with its gradients on the target, or with what it raised there.
RunTarget = Callable[[Mapping[str, Arrays], Collection[str]], Iterable[tuple[str, Arrays | str]]]

_FED_LOST = unchecked("it is fed a gradient that float16 has already lost.")


def forward_not_ok(evidence: GradientEvidence) -> Outcome | None:
    """Different outputs have different gradients."""
    verdict = evidence.forward.verdict
    if verdict == "ok" or evidence.forward.rule == all_zeros.__name__:
        return None
    state = "at fault" if verdict in FAULTS else "unchecked"
    return evidence.look.outcome(unchecked(f"its forward pass is {state}."))


def rounding(evidence: GradientEvidence) -> Outcome | None:
    """Rounding the operands, and the noise that this causes, explain the difference."""
    evidence.take_second_look()
    return None if evidence.look.failed else _judge_agreement(evidence)


def flipped_draws(evidence: GradientEvidence) -> Outcome | None:
    """The sides took different branches for some examples, by chance."""
    cause = "rounding moved a random draw across a threshold, so its gradient differs by chance."
    return evidence.look.outcome(unchecked(cause)) if evidence.forward.is_random else None


def nan_operand(evidence: GradientEvidence) -> Outcome | None:
    """Backends are free to hand NaN backward in their own ways."""
    judgement = unchecked("its gradient differs, but it is fed NaN or Inf already.")
    return evidence.look.outcome(judgement) if evidence.row.has_nonfinite_operands() else None


def lost_gradient(evidence: GradientEvidence) -> Outcome | None:
    """The gradient that arrives doesn't fit float16, which is a later row's fault."""
    return evidence.look.outcome(_FED_LOST) if evidence.is_fed_lost_gradient else None


# For gradients that fail their first look. The first that applies decides.
GRADIENT_EXCUSES = RuleTable[GradientEvidence](
    (forward_not_ok, rounding, flipped_draws, nan_operand, lost_gradient)
)


class GradientJudge:
    """Judges the gradients of one model on one target, check after check.

    What takes extra passes to learn about a row is kept for the later checks.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._flipping: set[str] = set()  # Rows in which rounding flips decisions, as in a ReLU.
        self._trials: dict[tuple[str, bool], Trials] = {}

    def judge(
        self, rows: Iterable[GradientRow], forward: Mapping[str, Outcome], run_target: RunTarget
    ) -> dict[str, Metrics]:
        """Return the metrics of each row. `forward` has the outcomes of their forward pass."""
        evidence = {
            row.forward.name: GradientEvidence(row, forward[row.forward.name], self._limits)
            for row in rows
        }
        for name in self._flipping & evidence.keys():
            evidence[name].mask_open_slopes()
        upstream = {name: each.upstream for name, each in evidence.items()}
        results: dict[str, Metrics] = {}
        while evidence:
            for name, gradients in run_target(upstream, list(evidence)):
                if isinstance(gradients, str):
                    outcome = Outcome(causes.raised(gradients, "its gradient"))
                else:
                    evidence[name].take_first_look(gradients)
                    if _may_have_flipped(evidence[name]) and evidence[name].mask_open_slopes():
                        self._flipping.add(name)
                        continue  # The target runs again, for all such rows at once.
                    outcome = self._judge(name, evidence[name])
                # Dropping the evidence frees the row's reruns.
                metrics = outcome.metrics(math.nan, evidence.pop(name).look.pair)
                results[name] = replace(metrics, channel_ratio=math.nan, element_ratio=math.nan)
        return results

    def _judge(self, name: str, evidence: GradientEvidence) -> Outcome:
        if not (evidence.is_masked or evidence.look.failed):
            return _judge_agreement(evidence)
        try:
            if excused := GRADIENT_EXCUSES.decide(evidence):
                return excused
        except RerunFailed as error:
            cause = f"its gradient raised when it was run alone ({error})."
            return evidence.look.outcome(unchecked(cause))
        look = evidence.look
        key = name, look.measured[look.worst].nonfinite > 0
        if key not in self._trials:
            self._trials[key] = gradient_causes.run_trials(evidence)
        return look.outcome(gradient_causes.explain(evidence, self._trials[key]))


def _may_have_flipped(evidence: GradientEvidence) -> bool:
    """A flipped decision shows in more than a bias, whose gradient often is zero in theory."""
    row = evidence.row
    shows = any(not row.weight_name(x) or len(row.shapes[x]) > 1 for x in evidence.look.failed)
    return shows and not evidence.is_masked and evidence.forward.verdict == "ok"


def _judge_agreement(evidence: GradientEvidence) -> Outcome:
    """Gradients that agree prove nothing if all zeros would agree too."""
    look, row = evidence.look, evidence.row
    nonzero = [found for found in look.measured.values() if found.reference_rms]
    if not nonzero and evidence.is_fed_nan:
        return look.outcome(unchecked("it is fed a gradient of NaN or Inf."))
    if not nonzero and evidence.is_masked:
        cause = "its outputs are saturated, where 16 bits hold nothing of the slope."
        return look.outcome(unchecked(cause))
    if not nonzero and any(found.is_void for found in look.measured.values()):
        return look.outcome(unchecked("its gradient is nothing but NaN or Inf, on both sides."))
    if not nonzero or any(found.limit < evidence.limits.zeros_pass for found in nonzero):
        return look.outcome(OK)
    largest = max(look.reference.values(), key=rms_of)
    if not evidence.is_lost(largest, row.number_format.name):
        cause = "its gradient is too sensitive to rounding for any difference to mean something."
        return look.outcome(unchecked(cause))
    if evidence.is_fed_lost_gradient:
        return look.outcome(_FED_LOST)
    if row.loss_scale is not None:
        return look.outcome(gradient_causes.underflow(rms_of(largest), row.loss_scale))
    cause = "its gradient is too small for float16, beside those of the other layers."
    return look.outcome(unchecked(cause))
