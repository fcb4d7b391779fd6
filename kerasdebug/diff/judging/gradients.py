"""Decides the verdict of each row in the backward pass. docs/method.md explains the steps."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from kerasdebug.diff.judging import causes, gradient_causes
from kerasdebug.diff.judging.doubts import DOUBTS
from kerasdebug.diff.judging.gradient_causes import Trials
from kerasdebug.diff.judging.gradient_evidence import GradientEvidence
from kerasdebug.diff.judging.limits import Limits
from kerasdebug.diff.judging.outcomes import OK, Outcome, RuleTable, unchecked
from kerasdebug.diff.judging.questions import Arrays, GradientRow, RerunFailed, TensorPair
from kerasdebug.diff.measure import rms_of
from kerasdebug.diff.records import FAULTS, Metrics

# Is given every row's upstream gradients, and the rows whose results are wanted. It yields each
# one's name with its gradients on the target, or with what it raised there.
RunTarget = Callable[[Mapping[str, Arrays], Collection[str]], Iterable[tuple[str, Arrays | str]]]

_FED_LOST = unchecked("it is fed a gradient that float16 has already lost.")


def forward_not_ok(evidence: GradientEvidence) -> Outcome | None:
    """Different outputs have different gradients."""
    verdict = evidence.forward.verdict
    if verdict == "ok" or (verdict == "unchecked" and DOUBTS.has_decided(evidence.forward)):
        return None
    state = "at fault" if verdict in FAULTS else "unchecked"
    return evidence.look.outcome(unchecked(f"its forward pass is {state}."))


def small_loss(evidence: GradientEvidence) -> Outcome | None:
    """Confident, right predictions give a gradient near zero, where a relative error is none."""
    look = evidence.look
    measured = {key: evidence.beside_usual_size(key) for key in look.failed}
    if not measured or not all(found.rms_ratio <= 1 for found in measured.values()):
        return None
    return replace(look.outcome(OK), final=measured[look.worst])


def rounding(evidence: GradientEvidence) -> Outcome | None:
    """Rounding the operands, and the noise that this causes, explain the difference.

    From here on, `evidence.look` is the second look.
    """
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
    (forward_not_ok, small_loss, rounding, flipped_draws, nan_operand, lost_gradient)
)


def nan_upstream(evidence: GradientEvidence) -> Outcome | None:
    """Nothing was left once the NaN and Inf that arrive were zeroed."""
    judgement = unchecked("it is fed a gradient of NaN or Inf.")
    return (
        evidence.look.outcome(judgement) if evidence.look.is_zero and evidence.is_fed_nan else None
    )


def saturated(evidence: GradientEvidence) -> Outcome | None:
    """Nothing was left once the saturated outputs were left out."""
    judgement = unchecked("its outputs are saturated, where rounding leaves nothing of the slope.")
    return (
        evidence.look.outcome(judgement) if evidence.look.is_zero and evidence.is_masked else None
    )


def all_nan(evidence: GradientEvidence) -> Outcome | None:
    """It holds no number on either side."""
    look = evidence.look
    if not (look.is_zero and any(found.is_void for found in look.measured.values())):
        return None
    return look.outcome(unchecked("its gradient is nothing but NaN or Inf, on both sides."))


def too_small_or_noisy(evidence: GradientEvidence) -> Outcome | None:
    """The limits are so wide that a gradient of all zeros would agree too."""
    look, row = evidence.look, evidence.row
    limits = (found.limit for found in look.measured.values() if found.reference_rms)
    if look.is_zero or any(limit < evidence.limits.meaningless for limit in limits):
        return None
    if evidence.beside_usual_size(look.worst).rms_ratio <= 1:
        return None  # The loss is near zero, and so is its gradient on both sides.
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


# For gradients that agree, at the first look or at the second. The first that applies decides.
GRADIENT_DOUBTS = RuleTable[GradientEvidence](
    (nan_upstream, saturated, all_nan, too_small_or_noisy)
)


@dataclass(frozen=True)
class GradientResult:
    """The verdict on one row's gradients.

    Attributes:
        metrics: What a report shows.
        rule: The name of the excuse or doubt that decided, if one did.
        pair: At a fault, both sides' values of the worst gradient.
        evidence: At a fault, all that was measured. It holds on to the passes of its check.
    """

    metrics: Metrics
    rule: str = ""
    pair: TensorPair | None = None
    evidence: GradientEvidence | None = None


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
    ) -> dict[str, GradientResult]:
        """Return the result of each row. `forward` has the outcomes of their forward pass."""
        evidence = {
            row.forward.name: GradientEvidence(row, forward[row.forward.name], self._limits)
            for row in rows
        }
        for name in self._flipping & evidence.keys():
            evidence[name].zero_upstream_at_kinks()
        upstream = {name: each.upstream for name, each in evidence.items()}
        results: dict[str, GradientResult] = {}
        while evidence:
            for name, gradients in run_target(upstream, list(evidence)):
                if isinstance(gradients, str):
                    outcome = Outcome(causes.raised(gradients, "its gradient"))
                else:
                    evidence[name].take_first_look(gradients)
                    if (
                        _may_have_flipped(evidence[name])
                        and evidence[name].zero_upstream_at_kinks()
                    ):
                        self._flipping.add(name)
                        continue  # The target runs again, for all such rows at once.
                    outcome = self._judge(name, evidence[name])
                found = evidence.pop(name)  # Dropping the evidence frees the row's reruns.
                metrics = outcome.metrics(math.nan, found.look.pair)
                metrics = replace(metrics, channel_ratio=math.nan, element_ratio=math.nan)
                at_fault = (found.look.pair(outcome.key), found) if outcome.is_fault else ()
                results[name] = GradientResult(metrics, outcome.rule, *at_fault)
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
    return GRADIENT_DOUBTS.decide(evidence) or evidence.look.outcome(OK)
