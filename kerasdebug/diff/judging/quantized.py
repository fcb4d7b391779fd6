"""Weighs quantized rows: rounding that passes the tests may still cost the outputs too much.

A row's harm is the error that it alone causes in the model's outputs, with all else exact.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.judging import limits as constants
from kerasdebug.diff.judging import quantized_causes as causes
from kerasdebug.diff.judging.evidence import RowEvidence
from kerasdebug.diff.judging.harm import error_in, own_difference
from kerasdebug.diff.judging.outcomes import OK, Judgement, Outcome, RuleTable, unchecked
from kerasdebug.diff.judging.questions import TensorPair
from kerasdebug.diff.measure import Measurement, relative_error
from kerasdebug.diff.records import FAULTS
from kerasdebug.progress import progress


@dataclass(frozen=True)
class Harm:
    """What one row's error alone does to the model's outputs.

    Attributes:
        error: The relative L2 error of the worst output. NaN if the row was not weighed.
        may_cost_channels: Whether an output loses channels.
        moves_most_examples: Whether most examples move, and not just a few decisions.
    """

    error: float = math.nan
    may_cost_channels: bool = True
    moves_most_examples: bool = True


class WeighedRow:
    """A quantized row with its harm, beside the harms of all `others`.

    Attributes:
        lost_at: The relative error at which its tensor, or a channel, has lost its signal.
        unusual: The least harm that stands out among the other rows'.
        notable: The least harm that counts where only a part of its tensor is lost.
    """

    def __init__(
        self, evidence: RowEvidence, outcome: Outcome, harm: Harm, others: Sequence[float]
    ) -> None:
        assert outcome.first is not None
        self.evidence, self.limits, self.harm, self.others = evidence, evidence.limits, harm, others
        self.outcome = replace(outcome, harm=harm.error)
        self.measured = outcome.first
        self.pair = evidence.pair(outcome.key)
        self.scale = evidence.row.quantized[outcome.key]
        self.lost_at = _lost_at(evidence, outcome)
        # Where every layer's rounding is amplified, that of a small part is too.
        self.unusual = constants.HARM_ABOVE_USUAL * float(np.median(others or [0]))
        self.notable = max(self.limits.notable_harm, self.unusual)

    @property
    def is_answer(self) -> bool:
        """Whether it gives probabilities that nothing computes with."""
        return self.pair.is_probability and self.evidence.row.is_model_output(self.outcome.key)

    @property
    def can_lose_signal(self) -> bool:
        """Not for integers, nor for such probabilities while they are near, measured against 1."""
        step = max(self.scale.step, constants.PROBABILITY_STEP)
        is_near = self.measured.max_abs_error <= self.limits.quantized_probability_steps * step
        return self.pair.reference.dtype.kind == "f" and not (is_near and self.is_answer)

    def fault(self, judgement: Judgement, ratio: float) -> Outcome:
        """Return a fault for a loss that was measured at `ratio` times its limit."""
        final = replace(self.measured, limit=self.measured.error / ratio, rms_ratio=ratio)
        return replace(self.outcome, judgement=judgement, final=final)


def lost_inner_values(row: WeighedRow) -> Outcome | None:
    """A tensor inside the group is rounded away whole, as attention scores are beside a mask."""
    error, limit = row.measured.error, row.limits.own_error
    is_lost = row.scale.wiped_out and error > limit and row.harm.error > row.limits.slight_harm
    if not (is_lost and row.can_lose_signal):
        return None
    return row.fault(causes.lost_inside(row.scale, row.measured), error / limit)


def lost_signal(row: WeighedRow) -> Outcome | None:
    """Too little is left of the tensor, or of what varies in it beside a large offset."""
    measured, error = row.measured, 0.0
    if measured.size < constants.MIN_ELEMENTS_FOR_SHARES or not row.can_lose_signal:
        return None
    if measured.error > row.lost_at and row.harm.error > row.limits.slight_harm:
        error = measured.error
    elif row.harm.error > row.notable and (spread := float(np.std(row.pair.reference))) > 0:
        error = measured.error * measured.reference_rms / spread
    if not error > row.lost_at:
        return None
    return row.fault(causes.too_coarse(row.scale, measured, error), error / row.lost_at)


def lost_channels(row: WeighedRow) -> Outcome | None:
    """Small channels are wiped out beside large ones, and the outputs need them."""
    if not row.can_lose_signal or row.is_answer:
        return None
    pair, losses = row.pair, channel_losses(row.pair, row.lost_at)
    if not (lost := losses > 1).any():
        return None
    # What large channels drown may seem to do little harm, since they dominate the outputs too.
    is_crowded = (
        lost.mean() >= constants.CROWDED_OUT_CHANNELS and row.measured.error < row.lost_at / 2
    )
    if not (row.harm.may_cost_channels or is_crowded) and row.harm.error < row.notable:
        return None
    rank = pair.reference.ndim
    shape = [-1 if axis == pair.channel_axis % rank else 1 for axis in range(rank)]
    change = own_difference(pair) * lost.reshape(shape)
    outputs = row.evidence.row.model_outputs_with({row.outcome.key: change})
    harm = error_in(outputs)
    is_drowned = is_crowded and not pair.is_probability and harm > 0
    if not (harm > row.notable or is_drowned or _loses_channels(outputs, row.lost_at)):
        return None
    final = replace(row.measured, channel_ratio=float(losses.max()))
    return replace(row.outcome, judgement=causes.lost_channels(row.scale, lost), final=final)


def amplified_rounding(row: WeighedRow) -> Outcome | None:
    """Its ordinary rounding alone costs the outputs their signal, and all the rest does not."""
    harm, is_alone = row.harm, math.hypot(*row.others) <= row.limits.notable_harm
    if not (harm.moves_most_examples and harm.error > row.lost_at and is_alone):
        return None
    judgement = causes.amplified(row.scale, row.measured, harm.error)
    return row.fault(judgement, harm.error / row.lost_at)


# Faults of a row that passed its tests. The first that applies decides.
LOSSES = RuleTable[WeighedRow]((lost_inner_values, lost_signal, lost_channels, amplified_rounding))


def weigh(rows: Sequence[RowEvidence], outcomes: Mapping[str, Outcome]) -> dict[str, Outcome]:
    """Return all outcomes, with the quantized `rows` given their harm and judged by it."""
    found = dict(outcomes)
    judged = {
        x.row.name: x
        for x in rows
        if found[x.row.name].key in x.row.quantized and found[x.row.name].verdict != "unchecked"
    }

    def urgency(name: str) -> tuple[bool, float]:
        outcome = found[name]
        return outcome.verdict != "ok", outcome.first.error if outcome.first else 0.0

    names = sorted(judged, key=urgency, reverse=True)[: constants.MAX_WEIGHED_LAYERS]
    harms: dict[str, Harm] = {}
    with progress("weighing quantized layers") as show:
        for name in names:
            show(f"{len(harms)} of {len(names)}")
            harms[name] = _harm(judged[name], found[name])
        for name, evidence in judged.items():
            others = [harm.error for other, harm in harms.items() if other != name]
            others = [error for error in others if error > 0]
            row = WeighedRow(evidence, found[name], harms.get(name, Harm()), others)
            if row.outcome.verdict != "ok" and (final := _coarse_in_places(row)):
                row.outcome = replace(row.outcome, judgement=OK, final=final)
            found[name] = (row.outcome.verdict == "ok" and LOSSES.decide(row)) or row.outcome
    return found | _inherited_faults(judged, found)


def _harm(evidence: RowEvidence, outcome: Outcome) -> Harm:
    changes = {key: own_difference(evidence.pair(key)) for key in evidence.row.quantized}
    outputs = evidence.row.model_outputs_with(changes)
    examples = (np.atleast_1d(output.reference, output.target) for output in outputs)
    typical = max((np.median([*map(relative_error, *x)] or [0]) for x in examples), default=0)
    return Harm(
        error_in(outputs),
        _loses_channels(outputs, _lost_at(evidence, outcome)),
        not typical <= evidence.limits.slight_harm,
    )


def _coarse_in_places(row: WeighedRow) -> Measurement | None:
    """Clear a harmless row that is off only where its operands are small beside others.

    A scale rounds small operands as coarsely as large ones, which ordinary noise leaves out.
    """
    evidence = row.evidence
    is_harmless = row.harm.error <= max(row.limits.slight_harm, row.unusual)
    if not is_harmless or not evidence.failed or row.measured.nonfinite:
        return None
    measured = evidence.with_noise
    if not all(measured[key].fails_in_places for key in evidence.failing(measured)):
        return None
    again = evidence.allowing_for(evidence.row.sensitivity(evidence.failed, by_scale=True))
    return None if evidence.failing(again) else again[row.outcome.key]


def _inherited_faults(
    rows: Mapping[str, RowEvidence], outcomes: Mapping[str, Outcome]
) -> dict[str, Outcome]:
    """Take back the faults of rows that are fed values unlike those they were calibrated on."""
    first: str | None = None
    cleared = {}
    for name, outcome in outcomes.items():
        if outcome.verdict not in FAULTS:
            continue
        may_inherit = name in rows and (first is not None or outcome.verdict == "precision")
        if may_inherit and _is_off_range(rows[name], outcome, first is not None):
            blamed = first or "earlier layers' rounding"
            cause = f"it is fed values that {blamed} has already spoiled."
            cleared[name] = replace(outcome, judgement=unchecked(cause), harm=math.nan)
        elif first is None:
            first = name
    return cleared


def _is_off_range(evidence: RowEvidence, outcome: Outcome, follows_fault: bool) -> bool:
    row, key, limit = evidence.row, outcome.key, evidence.limits.off_range
    if not row.quantized[key].step:
        return False
    if relative_error(row.without_earlier_errors(key), row.pair(key).reference) > limit:
        return True
    # Behind a fault its inputs count too, since a sigmoid hides how far its logits have moved.
    return follows_fault and row.input_error() > limit


def channel_losses(pair: TensorPair, share: float) -> Array:
    """Return each channel's error, in multiples of `share` of its own size.

    A channel that is seldom active, as some are behind a ReLU, has no size to speak of, and gets 0.
    """
    if pair.reference.ndim < 2 or pair.reference.shape != pair.target.shape or not pair.target.size:
        return np.zeros(0)
    expected, actual = (
        np.moveaxis(side, pair.channel_axis, -1).reshape(-1, side.shape[pair.channel_axis])
        for side in (pair.reference.astype(np.float64), pair.target)
    )
    least = max(constants.MIN_ACTIVE_VALUES, constants.MIN_ACTIVE_SHARE * len(expected))
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        errors, sizes = np.square(actual - expected).sum(axis=0), np.square(expected).sum(axis=0)
        losses = np.nan_to_num(np.sqrt(errors / sizes) / share)
    return np.where(np.count_nonzero(expected, axis=0) >= least, losses, 0)


def _loses_channels(outputs: Sequence[TensorPair], share: float) -> bool:
    """An output's channels may be unrelated things, such as boxes and scores."""
    floats = (x for x in outputs if x.reference.dtype.kind == "f" and not x.is_probability)
    losses = (channel_losses(output, share) > 1 for output in floats)
    return any(lost.size and lost.mean() >= constants.LOST_OUTPUT_CHANNELS for lost in losses)


def _lost_at(evidence: RowEvidence, outcome: Outcome) -> float:
    step = constants.QUANTIZED[evidence.row.quantized[outcome.key].name].step
    return max(evidence.limits.lost_signal, evidence.limits.lost_signal_steps * step)
