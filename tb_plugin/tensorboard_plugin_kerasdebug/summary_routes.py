"""What the routes for summaries answer. docs/dashboard.md lists them."""

import bisect
import dataclasses
from collections.abc import Callable

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.events.format import VERDICTS
from kerasdebug.events.layer_series import MEASURES, Table
from kerasdebug.events.times import LayerTimes
from kerasdebug.stats.health.rules import NAN_KINDS
from tensorboard_plugin_kerasdebug.catalog import Catalog
from tensorboard_plugin_kerasdebug.queries import Fields, Query, choice_of, number_of
from tensorboard_plugin_kerasdebug.routes import NO_VERDICT, end_of
from tensorboard_plugin_kerasdebug.summary_catalog import Summary, summary_beside

_MOST_DECADES = 6


def summaries(catalog: Catalog, query: Query) -> Fields:
    """Every run of summaries with its findings and times, and what could not be read."""
    found, problems = catalog.summaries.refresh()
    partners = {
        name: summary_beside(entry.timeline, found.values())
        for name, entry in (catalog.refresh()[0] if found else {}).items()
    }
    runs = [
        {
            **_outline(name, each),
            "experiment": catalog.experiment(each.log_dir),
            "timelines": [x for x in partners if partners[x] is each],
        }
        for name, each in found.items()
    ]
    return {"summaries": runs, "problems": problems}


def statistics_grid(catalog: Catalog, query: Query) -> Fields:
    """Columns × layers of one measure, in the form of `grid`.

    A size is shown against the run's usual one, and of a column's two extremes, that further off.
    """
    summary = _summary(catalog, query)
    table, measure = summary.table, choice_of(query, "metric", MEASURES)
    lows, highs = (each[MEASURES.index(measure)] for each in (table.lows, table.highs))
    usual, decades, values = 0, 1, highs
    if measure != "sparsity":
        usual, decades = _usual_size(np.stack([lows, highs]))
        with np.errstate(invalid="ignore"):
            values = np.where(lows.astype(np.float64) * highs < 100.0**usual, lows, highs)
    first = np.array(table.first_steps, np.float64)
    return {
        "metric": measure,
        "usual": usual,
        "decades": decades,
        "rows": [{"name": name} for name in table.layers],
        "first": first,
        "last": np.array(table.last_steps, np.float64),
        "next": np.append(first, _end(summary))[1:],
        "checks": np.array(table.counts, np.float64),
        "verdict": _codes(highs),
        "value": values,
        "output": {"verdict": _codes(table.losses), "error": table.losses},
    }


def statistics(catalog: Catalog, query: Query) -> Fields:
    """Every layer's least and greatest values, in the column that holds a step."""
    summary, step = _summary(catalog, query), number_of(query, "step")
    table = summary.table
    if not table.first_steps:
        return {"step": summary.steps[1], "last": summary.steps[1], "layers": []}
    at = max(bisect.bisect(table.first_steps, step) - 1, 0)
    ranges = np.stack([table.lows[:, at].T, table.highs[:, at].T], axis=-1).tolist()
    layers = [
        {"name": name, **dict(zip(MEASURES, each, strict=True))}
        for name, each in zip(table.layers, ranges, strict=True)
    ]
    return {"step": table.first_steps[at], "last": table.last_steps[at], "layers": layers}


def statistics_history(catalog: Catalog, query: Query) -> Fields:
    """One layer's least and greatest values in every column."""
    table, layer = _summary(catalog, query).table, query.get("layer", "")
    fields: Fields = {"steps": np.array(table.first_steps, np.float64)}
    if layer in table.layers:
        place = table.layers.index(layer)
        for measure, lows, highs in zip(MEASURES, table.lows, table.highs, strict=True):
            fields[measure] = [lows[:, place], highs[:, place]]
    return fields


DATA_ROUTES: tuple[Callable[[Catalog, Query], Fields], ...] = (
    summaries,
    statistics_grid,
    statistics,
    statistics_history,
)


def _outline(name: str, summary: Summary) -> Fields:
    table = summary.table
    is_nonfinite = np.isinf(table.highs).any(axis=(0, 1))
    return {
        "name": name,
        "revision": summary.revision,
        "written": summary.wall_times,
        "logged": summary.logged,
        "checks": len(table.first_steps),
        "first": summary.steps[0],
        "last": summary.steps[1],
        "end": _end(summary),
        "layers": len(table.layers),
        "nesting": max((layer.count("/") for layer in table.layers), default=0),
        "longest_name": max(map(len, table.layers), default=0),
        "measures": _logged_measures(table),
        "nonfinite_layers": [table.layers[place] for place in np.flatnonzero(is_nonfinite)],
        "findings": [
            {**dataclasses.asdict(x), "is_nan": x.kind in NAN_KINDS} for x in summary.findings
        ],
        "times": summary.times and _times(summary.times),
    }


def _logged_measures(table: Table) -> list[str]:
    return [x for x, highs in zip(MEASURES, table.highs, strict=True) if not np.isnan(highs).all()]


def _times(times: LayerTimes) -> Fields:
    """Users' names are no keys, since a packet gives some keys a meaning."""
    fields = dataclasses.asdict(times)
    columns = [fields.pop(key) for key in ("forward", "backward", "merged")]
    names = dict.fromkeys(name for column in columns for name in column)
    return {**fields, "layers": [[name, *(x.get(name) for x in columns)] for name in names]}


def _end(summary: Summary) -> int:
    """Where the step axis ends. A finding may come after the last logged step."""
    table = summary.table
    last = max([summary.steps[1], *(finding.step for finding in summary.findings)])
    if not table.first_steps:
        return last + 1
    return max(end_of(np.array(table.first_steps)), last + 1)


def _usual_size(sizes: Array) -> tuple[int, int]:
    """The median size's power of ten, and how many decades from it the others reach."""
    powers = np.log10(sizes[(sizes > 0) & np.isfinite(sizes)])
    if not powers.size:
        return 0, 1
    usual = round(float(np.median(powers)))
    return usual, int(np.clip(np.ceil(np.abs(powers - usual).max()), 2, _MOST_DECADES))


def _codes(values: Array) -> Array:
    codes = np.where(np.isinf(values), VERDICTS.index("nonfinite"), VERDICTS.index("ok"))
    return np.where(np.isnan(values), NO_VERDICT, codes).astype(np.uint8)


def _summary(catalog: Catalog, query: Query) -> Summary:
    return catalog.summaries.find(query.get("run", ""))
