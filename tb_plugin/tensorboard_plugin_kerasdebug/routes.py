"""What the routes for timelines answer. docs/dashboard.md lists them."""

import bisect
import dataclasses
from collections.abc import Callable

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.coverage import count_rows
from kerasdebug.diff.export import Export
from kerasdebug.diff.records import FAULTS, LayerDiff, LayerValues, Metrics, Side
from kerasdebug.diff.report import Report, culprit_case_of
from kerasdebug.diff.reproducer.script import Script
from kerasdebug.diff.reproducer.writing import NOT_RUN, script_from_log
from kerasdebug.errors import UsageError
from kerasdebug.events.format import OVERVIEW
from kerasdebug.events.overview import wall_times
from tensorboard_plugin_kerasdebug import pictures
from tensorboard_plugin_kerasdebug.catalog import Catalog, CatalogEntry
from tensorboard_plugin_kerasdebug.queries import Fields, Query, choice_of, number_of
from tensorboard_plugin_kerasdebug.summary_catalog import log_dir_of

MAX_COLUMNS = 4096
NO_VERDICT = 255
_PHASES = ("forward", "backward")
_ROWS = ("layers", "all")


def timelines(catalog: Catalog, query: Query) -> Fields:
    """Every timeline with its answer, and what could not be read."""
    entries, problems = catalog.refresh()
    outlines = [_outline(catalog, name, entry) for name, entry in entries.items()]
    return {"timelines": outlines, "problems": problems}


def layer_runs(catalog: Catalog, query: Query) -> Fields:
    """The names of the timelines and the summaries that have a row of this name."""
    layer = query.get("layer", "")
    rows = {name: {row.name for row in x.overview.rows} for name, x in catalog.entries.items()}
    rows |= {name: x.layers for name, x in catalog.summaries.entries.items()}
    return {"runs": [name for name in rows if layer in rows[name]]}


def grid(catalog: Catalog, query: Query) -> Fields:
    """Columns × rows between two steps, with the worst of the checks that share a column."""
    overview = _entry(catalog, query).overview
    phase = choice_of(query, "phase", _PHASES)
    metric = choice_of(query, "metric", ("ratio", "carried_error"))
    low, high, count = (number_of(query, key) for key in ("low", "high", "columns"))
    if not (high - low >= 1 and 1 <= count <= MAX_COLUMNS):
        raise UsageError(f"Ask for a step or more, in 1 to {MAX_COLUMNS} columns.")
    rows = overview.rows if choice_of(query, "rows", _ROWS) == "all" else overview.layers
    bounds = overview.columns(low, high, int(count))
    steps = np.append(overview.steps, end_of(overview.steps)).astype(np.float64)
    return {
        "phase": phase,
        "metric": metric,
        "rows": [{"index": x.index, "name": x.name, "kind": x.kind, "part": x.part} for x in rows],
        "first": steps[bounds[:-1]],
        "last": steps[bounds[1:] - 1],
        "next": steps[bounds[1:]],
        "checks": np.diff(bounds).astype(np.float64),
        "verdict": _codes(overview.worst(phase, "verdict", bounds)[:, : len(rows)]),
        "value": overview.worst(phase, metric, bounds)[:, : len(rows)],
        "output": {
            "verdict": _codes(overview.worst("output", "verdict", bounds)),
            "error": overview.worst("output", "carried_error", bounds),
        },
    }


def history(catalog: Catalog, query: Query) -> Fields:
    """One row's metrics, or the outputs', at every check."""
    overview = _entry(catalog, query).overview
    part = choice_of(query, "phase", (*_PHASES, "output"))
    places = {row.name: place for place, row in enumerate(overview.rows)}
    table = overview.history(part, places.get(query.get("layer", ""), -1))
    metrics = dict(zip(OVERVIEW, table.T, strict=True))
    steps = overview.steps.astype(np.float64)
    return {**metrics, "verdict": _codes(metrics["verdict"]), "steps": steps}


def check(catalog: Catalog, query: Query) -> Fields:
    """Every row at one step."""
    step, report = _report(catalog, query)
    return {
        "step": step,
        "layers": [*map(_row, report.layers)],
        "step_rows": [*map(_row, report.step_rows)],
        "output": _metrics(report.output),
        "note": report.note,
        "culprit": report.culprit and report.culprit.name,
    }


def values(catalog: Catalog, query: Query) -> Fields:
    """One row's values or gradients at one step, or else its pooled difference and the reason."""
    _, report = _report(catalog, query)
    phase = choice_of(query, "phase", _PHASES)
    row = next((row for row in report.rows if row.name == query.get("layer")), None)
    metrics = getattr(row, phase, None)
    if row is None or metrics is None:
        return {}
    found = _values_in(phase, report, row)
    is_batch = phase == "forward" and row.part == "layer"
    if isinstance(found, str):
        fields: Fields = {"message": found}
    else:
        # Four axes are only known to be images in a layer's outputs.
        channel = query.get("channel", None if is_batch else "all")
        chosen = channel if channel in (None, "all") else int(number_of(query, "channel"))
        fields = pictures.describe(found, chosen)
    pooled = {"size": metrics.difference.shape, "difference": metrics.difference}
    return {**fields, "pooled": pooled, "part": row.part, "is_batch": is_batch}


def _values_in(phase: str, report: Report, row: LayerDiff) -> LayerValues | str:
    """Give the two arrays that a phase compared, or say why they are missing."""
    if phase == "backward" and not (row.phase == "backward" and row.verdict in FAULTS):
        return "Gradients are stored as pooled differences only, unless they are the fault."
    if (found := report.values(row.index)) is None:
        return report.why_no_values(row.index)
    if phase == "forward":
        return found
    if found.gradients is None:
        return "This log holds these gradients as pooled differences only."
    return LayerValues(*found.gradients, example=found.gradient_slice)


def selection(catalog: Catalog, query: Query) -> Fields:
    """What an export would hold and lack, which a download has no way to say."""
    try:
        _, export = prepare_export(catalog, query)
    except UsageError as error:
        return {"error": str(error)}
    export.survey()
    holds = count_rows(row.part for row in export.stored)
    return {"stored": len(export.stored), "holds": holds, "notes": export.notes()}


def reproducer(catalog: Catalog, query: Query) -> Fields:
    """What the download of the culprit's script would say, or why there is none."""
    try:
        culprit_case_of(_report(catalog, query)[1])
    except UsageError as error:
        return {"error": str(error)}
    return {"note": NOT_RUN}


def prepare_script(catalog: Catalog, query: Query) -> tuple[int, Script]:
    step, report = _report(catalog, query)
    return step, script_from_log(culprit_case_of(report))


def prepare_export(catalog: Catalog, query: Query) -> tuple[int, Export]:
    step, report = _report(catalog, query)
    return step, Export(report, query.get("index", "0-9"))


DATA_ROUTES: tuple[Callable[[Catalog, Query], Fields], ...] = (
    timelines,
    layer_runs,
    grid,
    history,
    check,
    values,
    selection,
    reproducer,
)


def _outline(catalog: Catalog, name: str, entry: CatalogEntry) -> Fields:
    timeline = entry.timeline
    return {
        "name": name,
        "experiment": catalog.experiment(log_dir_of(timeline)),
        "written": wall_times(timeline) or (0, 0),
        "superseded": timeline.superseded,
        "revision": entry.revision,
        "checks": len(timeline.steps),
        "first": timeline.steps[0],
        "last": timeline.steps[-1],
        "end": end_of(entry.overview.steps),
        "layers": len(entry.overview.layers),
        "nesting": max((row.name.count("/") for row in entry.overview.layers), default=0),
        "longest_name": max((len(row.name) for row in entry.overview.rows), default=0),
        "backward": entry.overview.has_backward,
        "target": _side(timeline.target),
        "reference": _side(timeline.reference),
        "answer": dataclasses.asdict(entry.answer),
    }


def _side(side: Side) -> Fields:
    return {**vars(side), "versions": list(side.versions.items())}


def end_of(steps: Array) -> int:
    """A check's cell reaches to the next check. The last one gets the usual width."""
    return int(steps[-1]) + (int(np.median(np.diff(steps))) if len(steps) > 1 else 1)


def _codes(verdicts: Array) -> Array:
    return np.where(np.isnan(verdicts), NO_VERDICT, verdicts).astype(np.uint8)


def _row(row: LayerDiff) -> Fields:
    return {**vars(row), "forward": _metrics(row.forward), "backward": _metrics(row.backward)}


def _metrics(metrics: Metrics | None) -> Fields | None:
    if metrics is None:
        return None
    fields = {name: value for name, value in vars(metrics).items() if name != "difference"}
    return {**fields, "ratio": metrics.ratio}


def _entry(catalog: Catalog, query: Query) -> CatalogEntry:
    return catalog.find(query.get("run", ""))


def _report(catalog: Catalog, query: Query) -> tuple[int, Report]:
    """Give the check whose cell holds the step, so that a link to any step finds one."""
    timeline = _entry(catalog, query).timeline
    step = timeline.steps[max(bisect.bisect(timeline.steps, number_of(query, "step")) - 1, 0)]
    return step, timeline.report(step)
