"""The table of ways in which a 16-bit variable loses its change: an update, or a layer's state.

The usual tests allow for the rounding of the stored value, so they would pass these.
"""

from dataclasses import replace

import numpy as np

from kerasdebug.diff.judging.evidence import RowEvidence, storage_rounding
from kerasdebug.diff.judging.limits import FORMATS, UNDERFLOWING_SHARE
from kerasdebug.diff.judging.outcomes import Judgement, Outcome, RuleTable
from kerasdebug.diff.judging.questions import Key, TensorPair
from kerasdebug.diff.records import Verdict
from kerasdebug.text import as_share


def slot_underflows(evidence: RowEvidence) -> Outcome | None:
    """The weight's step is off, and an optimizer slot that it is divided by has become zero."""
    weight, *slots = evidence.first
    if weight not in evidence.failed:
        return None
    for key, pair in _in_16_bits(evidence, slots):
        assert pair.variable is not None
        new, dtype = np.abs(pair.variable.old + pair.reference), pair.variable.dtype
        share = np.sum((new > 0) & (new < FORMATS[dtype].floor)) / max(np.sum(new > 0), 1)
        if share > UNDERFLOWING_SHARE and not evidence.second.passes:
            cause = (
                f"{evidence.row.describe(key)} underflows in {dtype}, in {as_share(share)} of its "
                f"values, so the weight takes a different step; use mixed_{dtype}."
            )
            verdict: Verdict = "nonfinite" if evidence.first[weight].nonfinite else "precision"
            return evidence.outcome(Judgement(verdict, f"underflows in {dtype}", cause))
    return None


def rounds_away(evidence: RowEvidence) -> Outcome | None:
    """Most of the change is too small beside the old value to move it."""
    for key, pair in _in_16_bits(evidence, list(evidence.first)):
        assert pair.variable is not None
        dtype, sizes = pair.variable.dtype, np.nan_to_num(np.abs(pair.reference), posinf=0)
        is_lost = (pair.target == 0) & (sizes <= storage_rounding(pair) + FORMATS[dtype].floor)
        share = float(np.sum(sizes, where=is_lost) / sizes.sum()) if sizes.any() else 0.0
        if share > evidence.limits.lost_change:
            is_first = evidence.row.kind == "update" and key == next(iter(evidence.first))
            what = "this update" if is_first else f"the change of {evidence.row.describe(key)}"
            cause = f"{as_share(share)} of {what} rounds away in {dtype}; use mixed_{dtype}."
            first = evidence.first[key]
            final = replace(
                first.against_size(share, evidence.limits.lost_change), limit=first.limit
            )
            return Outcome(
                Judgement("precision", f"rounds away in {dtype}", cause), key, first, final
            )
    return None


def _in_16_bits(evidence: RowEvidence, keys: list[Key]) -> list[tuple[Key, TensorPair]]:
    if evidence.row.is_in_model or not evidence.row.number_format.is_half:
        return []
    pairs = ((key, evidence.row.pair(key)) for key in keys)
    return [(key, x) for key, x in pairs if x.variable and FORMATS[x.variable.dtype].is_half]


# Tried before all other rules, whether or not the row passes its first look.
LOST_CHANGES = RuleTable[RowEvidence]((slot_underflows, rounds_away))
