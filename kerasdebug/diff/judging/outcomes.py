"""What the judge answers, and how that goes into a report."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from kerasdebug.diff.judging.questions import Key, TensorPair
from kerasdebug.diff.measure import Measurement, pooled_difference
from kerasdebug.diff.records import FAULTS, Metrics, Verdict

Evidence = TypeVar("Evidence")


@dataclass(frozen=True)
class Judgement:
    """A verdict, the few words that follow the row's name, and the sentence that explains it."""

    verdict: Verdict
    symptom: str = ""
    cause: str = ""


OK = Judgement("ok")


def unchecked(cause: str) -> Judgement:
    """Return the judgement of a row about which nothing can be said, for this reason."""
    return Judgement("unchecked", "is unchecked", cause)


@dataclass(frozen=True)
class Outcome:
    """A row's judgement, and the measurements of its worst tensor.

    Attributes:
        judgement: The verdict and its cause.
        key: The worst tensor.
        first: That tensor at the first look.
        final: That tensor at the look that decided.
        rule: The name of the excuse or rule that decided, if one did.
        is_random: Whether chance makes the sides differ, so that later rows should be given the
            reference's values.
        shift: How far rounding its operands alone moves it, where that was measured.
        harm: The error that a quantized row alone causes in the model's outputs.
    """

    judgement: Judgement
    key: Key | None = None
    first: Measurement | None = None
    final: Measurement | None = None
    rule: str = ""
    is_random: bool = False
    shift: float = 0.0
    harm: float = math.nan

    @property
    def verdict(self) -> Verdict:
        return self.judgement.verdict

    @property
    def is_fault(self) -> bool:
        return self.verdict in FAULTS

    def metrics(self, carried_error: float, pair: Callable[[Key], TensorPair]) -> Metrics:
        """Return what a report shows of it. `pair` is asked only at a fault."""
        verdict, symptom, cause = self.verdict, self.judgement.symptom, self.judgement.cause
        first, final = self.first, self.final
        if first is None or final is None:
            nothing = 0.0 if verdict == "ok" else math.nan
            return Metrics(
                verdict, nothing, carried_error, rms_ratio=nothing, symptom=symptom, cause=cause
            )
        if verdict in FAULTS:
            both = pair(self.key)
            difference = pooled_difference(both.reference, both.target, both.channel_axis)
        else:
            with np.errstate(over="ignore"):
                difference = np.array(first.peaks).astype(np.float32).reshape(-1, 1)
        explained = max(0.0, first.error - final.error) if verdict == "ok" else 0.0
        return Metrics(
            verdict=verdict,
            own_error=first.error,
            carried_error=carried_error,
            limit=final.limit + explained,
            rms_ratio=final.rms_ratio,
            scale_ratio=final.scale_ratio,
            channel_ratio=final.channel_ratio,
            element_ratio=final.element_ratio,
            max_abs_error=first.max_abs_error,
            nonfinite=first.nonfinite,
            symptom=symptom,
            cause=cause,
            difference=difference,
            harm=self.harm,
        )


@dataclass(frozen=True)
class RuleTable(Generic[Evidence]):
    """Rules that are tried in order. Each returns an outcome, or None to leave it to the next."""

    rules: tuple[Callable[[Evidence], Outcome | None], ...]

    def decide(self, evidence: Evidence) -> Outcome | None:
        """Return the outcome of the first rule that applies, marked with that rule's name."""
        for rule in self.rules:
            if outcome := rule(evidence):
                return replace(outcome, rule=outcome.rule or rule.__name__)
        return None

    def has_decided(self, outcome: Outcome) -> bool:
        """Return whether one of its rules gave this outcome."""
        return any(outcome.rule == rule.__name__ for rule in self.rules)
