"""Keeps more and more layers in float32 until the check passes, and then gives back what it can."""

from kerasdebug.curing.layers import LayerGraph
from kerasdebug.curing.trials import CureTrial, CureTrials
from kerasdebug.diff.records import FAULTS
from kerasdebug.diff.render import headline

_PATIENT_ROUNDS = 2


class Incurable(Exception):
    """No choice of layers helps. The message says why, in whole sentences."""


def fewest_layers(graph: LayerGraph, trials: CureTrials) -> list[str]:
    """Return layers with which the check passes, and without any one of which it fails."""
    first = trials.keeping(())
    assert first.report is not None
    if not (first.ok or first.suspects or first.report.output.verdict in FAULTS):
        raise Incurable(f"There is no fault to start from. {headline(first.report)}")
    keep = _give_back(_enough_layers(graph, trials), trials)
    if keep and not graph.not_kept(graph.calls, keep):
        raise Incurable("The check passes only with every layer in float32.")
    return [name for name in graph.not_kept(graph.calls, ()) if name in keep]


def _enough_layers(graph: LayerGraph, trials: CureTrials) -> list[str]:
    """Return layers with which the check passes, those that are least likely needed first."""
    # By name. A layer that was kept only for its neighbours' sake has a harm of -1.
    harms: dict[str, float] = {}
    reach, rounds = 1, 0
    while not (trial := trials.keeping(harms)).ok:
        added: dict[str, float] = {}
        stubborn: list[str] = []
        at_fault: list[str] = []
        for fault in trial.suspects:
            rows = graph.rows_behind(fault)
            names = graph.not_kept(rows, harms)
            added |= dict.fromkeys(names, fault.harm if fault.harm > 0 else 0.0)
            stubborn += [] if names else rows
            at_fault += rows
        if stubborn or not added or any(row.verdict == "wrong" for row in trial.suspects):
            _require_precision_is_the_cause(trial, trials.in_float32())
        # A kept layer is fed rounded values, and its outputs are rounded again. And a fault can
        # hide the next one, so a search that drags on keeps the layers around new faults too.
        rounds += 1
        for row in (stubborn if rounds <= _PATIENT_ROUNDS else at_fault) * reach:
            added |= dict.fromkeys(graph.around(row, [*harms, *added]), -1.0)
        if not added:
            ranked = [row.name for row in trial.report.by_harm] if trial.report is not None else []
            rows = [*filter(graph.calls.__contains__, ranked), *reversed(list(graph.calls))]
            added = dict.fromkeys(graph.not_kept(rows, harms)[:reach], -1.0)
        if not added:
            why = f" {headline(trial.report)}" if trial.report is not None else ""
            raise Incurable(f"The check fails even with every layer kept in float32.{why}")
        # Doubling keeps the number of checks small where many layers are needed.
        reach *= 2 if min(added.values()) < 0 else 1
        harms |= added
    # Without their block, the layers in it may be enough, if they were at fault and it was not.
    blocks = {name: [x for x in harms if name.startswith(f"{x}/")] for name in harms}
    needed = (name for name in harms if all(harms[x] < 0 <= harms[name] for x in blocks[name]))
    return sorted(needed, key=lambda name: (name.count("/"), harms[name]))


def _require_precision_is_the_cause(trial: CureTrial, in_float32: CureTrial) -> None:
    if in_float32.ok or in_float32.report is None:
        return
    names = {row.name for row in trial.suspects}
    lasting = [row for row in in_float32.suspects if row.name in names]
    if lasting or not names:
        report = in_float32.report
        why = f"{lasting[0].name} {lasting[0].symptom}: {lasting[0].cause}" if lasting else ""
        raise Incurable(
            f"Precision is not the cause: the check fails on {report.target.words} too. "
            f"{why or headline(report)}"
        )


def _give_back(keep: list[str], trials: CureTrials) -> list[str]:
    """Try each layer, until none can go: giving one back may have made another needless."""
    while True:
        before, at, size = len(keep), 0, 1
        while at < len(keep):
            fewer = keep[:at] + keep[at + size :]
            if trials.keeping(fewer).ok:
                keep, size = fewer, 2 * size  # Needless layers come in runs.
            elif size > 1:
                size = 1
            else:
                at += 1
        if len(keep) == before:
            return keep
