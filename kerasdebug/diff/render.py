"""A report as one screen of text, as a notebook table, and as JSON."""

import html
import math
import textwrap
from collections.abc import Iterable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from kerasdebug.diff.coverage import count_rows
from kerasdebug.diff.judging.causes import RAISES
from kerasdebug.diff.records import FAULTS, LayerDiff, Metrics, quoted_source
from kerasdebug.text import printable

if TYPE_CHECKING:
    from kerasdebug.diff.report import Report

_TEXT_ROWS = 10
_HEALTHY_ROWS = 1
_HTML_ROWS = 40
_RANKED = 3
_WIDTH = 100
_NAME_WIDTH = 36


def headline(report: "Report") -> str:
    """The answer in a sentence."""
    checked = [row.part for row in report.rows if row.verdict != "unchecked"]
    if (culprit := report.culprit) is not None:
        return f"{culprit.name} {culprit.symptom}: {culprit.cause}"
    if "layer" not in checked:
        return "No layer could be checked."
    if report.output.verdict in FAULTS:
        return f"No single layer is at fault, but the outputs differ: {report.output.cause}"
    if report.output.verdict == "unchecked":
        return f"No layer is at fault, but the outputs are unchecked: {report.output.cause}"
    agrees = f"The target agrees with the reference in {count_rows(checked)}"
    if raising := next((row for row in report.step_rows if row.symptom == RAISES), None):
        return f"{raising.name} {RAISES}. {agrees}."
    if report.output.cause:
        return f"{agrees}, though {report.output.cause}"
    return f"{agrees}{',' if len(set(checked)) > 1 else ''} and in the outputs."


def as_text(report: "Report") -> str:
    """Render a report in about 24 lines, whatever the model's size."""
    further = _further_causes(report)
    shown = _most_telling(report, _TEXT_ROWS - len(further))
    columns = _columns(report)
    table = [columns]
    table += [tuple(_shorten(x, row) for x in _cells(row)[: len(columns)]) for row in shown]
    widths = [max(len(row[column]) for row in table) for column in range(len(columns))]
    lines = _wrap(headline(report), 5)
    if report.culprit and report.culprit.source:
        lines += _wrap(f"  source     {quoted_source(report.culprit)}", 2)
    if report.culprit and report.culprit.wrong_side:
        lines.append(f"  wrong side {report.culprit.wrong_side}")
    lines += [printable(f"  reference  {report.reference}")]
    lines += [printable(f"  target     {report.target}")]
    if report.differences:
        lines += _wrap(f"What differs: {'; '.join(report.differences)}.", 4)
    lines += [""]
    for row in table:
        cells = zip(row, "><<<>>>>", widths, strict=False)
        lines.append("  ".join(f"{cell:{align}{width}}" for cell, align, width in cells))
    lines += ["", *_wrap(_totals(report, len(shown)), 3), *further]
    for remark in _remarks(report):
        lines += _wrap(remark, 2)
    if report.unchecked:
        first = report.unchecked[0]
        lines += _wrap(f"{first.name} is unchecked: {first.cause}", 2)
    return "\n".join(lines + _wrap(" ".join(report.not_compared), 4))


def as_html(report: "Report") -> str:
    """Render a report for a notebook."""
    shown = _most_telling(report, _HTML_ROWS)
    columns = _columns(report)
    rows = ["".join(f"<th>{column}</th>" for column in (*columns, "cause"))]
    for layer in shown:
        style = "text-align:left" + (";font-weight:bold" if layer.verdict in FAULTS else "")
        cells = (*_cells(layer)[: len(columns)], layer.cause)
        rows.append("".join(f'<td style="{style}">{html.escape(cell)}</td>' for cell in cells))
    differences = "".join(f"<br>{html.escape(each)}" for each in report.differences)
    closing = " ".join((_totals(report, len(shown)), *_remarks(report), *report.not_compared))
    source = report.culprit and quoted_source(report.culprit)
    return (
        f"<p><b>{html.escape(headline(report))}</b></p>"
        f"{f'<p><code>{html.escape(source)}</code></p>' if source else ''}"
        f"<p>reference: {html.escape(str(report.reference))}<br>"
        f"target: {html.escape(str(report.target))}{differences}</p>"
        f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        f"<p>{html.escape(closing)}</p>"
    )


def as_json(report: "Report") -> dict[str, Any]:
    """Render a report as plain values. NaN and infinity become None, which JSON can hold."""
    return {
        "ok": report.ok,
        "summary": headline(report),
        "note": report.note,
        "culprit": None if report.culprit is None else report.culprit.name,
        "reference": str(report.reference),
        "target": str(report.target),
        "output": _metrics_json(report.output),
        "by_harm": [layer.name for layer in report.by_harm],
        "layers": [_row_json(layer) for layer in report.layers],
        "step_rows": [{**_row_json(row), "part": row.part} for row in report.step_rows],
        "not_compared": list(report.not_compared),
        "differences": list(report.differences),
    }


def _row_json(row: LayerDiff) -> dict[str, Any]:
    keys: tuple[str, ...] = (
        "index",
        "name",
        "kind",
        "parent",
        "shape",
        "dtype",
        "verdict",
        "phase",
    )
    keys += ("source", "source_code", "wrong_side")
    return {
        **{key: getattr(row, key) for key in keys},
        "forward": _metrics_json(row.forward),
        "backward": row.backward and _metrics_json(row.backward),
    }


def _metrics_json(metrics: Metrics) -> dict[str, Any]:
    values = {f.name: getattr(metrics, f.name) for f in fields(metrics) if f.name != "difference"}
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }


def _most_telling(report: "Report", limit: int) -> list[LayerDiff]:
    """Pick the faults, a few unchecked rows, the most harmful, and those nearest their limits."""
    healthy = [row for row in report.rows if row.verdict == "ok"]
    healthy.sort(key=lambda row: -row.forward.ratio if row.forward.ratio > 0 else 0)
    culprit = [] if report.culprit is None else [report.culprit]
    # Each part gets a place early, since hundreds of updates would crowd out the rest.
    ranked = [*culprit, *_first_of_each_part(report.faults), *report.faults]
    ranked += [*report.unchecked[:3], *report.by_harm, *_first_of_each_part(healthy)]
    ranked += [*sorted(healthy, key=lambda row: row.part != "layer"), *report.unchecked[3:]]
    distinct = list({row.index: row for row in ranked}.values())
    return sorted(distinct[:limit], key=lambda row: row.index)


def _further_causes(report: "Report") -> list[str]:
    """Explain the faults after the culprit, in lines that healthy rows can spare."""
    spare, lines = _TEXT_ROWS - len(report.faults) - _HEALTHY_ROWS, list[str]()
    for fault in (row for row in report.faults if row is not report.culprit):
        text = _wrap(f"{fault.name} {fault.symptom}: {fault.cause}", 3)
        if len(lines) + len(text) > spare:
            break
        lines += text
    return lines


def _first_of_each_part(rows: list[LayerDiff]) -> Iterable[LayerDiff]:
    return {row.part: row for row in reversed(rows)}.values()


def _cells(layer: LayerDiff) -> tuple[str, ...]:
    metrics = layer.backward if layer.backward and layer.phase == "backward" else layer.forward
    return (
        str(layer.index),
        layer.name,
        layer.kind,
        layer.verdict + (" (backward)" if layer.phase == "backward" else ""),
        _number(layer.own_error, ".1e"),
        _number(layer.carried_error, ".1e"),
        _number(metrics.ratio, ".2f" if metrics.ratio < 100 else ".3g", "×"),
        _number(layer.harm, ".1e"),
    )


def _columns(report: "Report") -> tuple[str, ...]:
    name = "name" if report.step_rows else "layer"
    columns = ("#", name, "kind", "verdict", "own error", "carried", "of limit")
    return (*columns, "harm") if report.by_harm else columns


def _remarks(report: "Report") -> list[str]:
    """Say what the table doesn't show."""
    remarks = []
    # Only a layer's fault explains differing outputs, so the headline would hide them.
    parts_at_fault = {row.part for row in report.faults}
    if parts_at_fault and "layer" not in parts_at_fault and report.output.verdict in FAULTS:
        remarks.append(f"The outputs differ too: {report.output.cause}")
    if worst := [f"{layer.name} ({layer.harm:.1e})" for layer in report.by_harm[:_RANKED]]:
        remarks.append(f"Most harm to the outputs: {', '.join(worst)}.")
    return [*remarks, report.note] if report.note else remarks


def _number(value: float, form: str, unit: str = "") -> str:
    if math.isnan(value):
        return "-"
    return f"{value:g}" if value in (0, math.inf) else f"{value:{form}}{unit}"


def _totals(report: "Report", shown: int) -> str:
    faults, unchecked, total = len(report.faults), len(report.unchecked), len(report.rows)
    phases = "forward and backward" if any(row.backward for row in report.layers) else "forward"
    rows = f"{count_rows(row.part for row in report.layers)}, {phases}"
    if report.step_rows:
        rows += f", with {count_rows(row.part for row in report.step_rows)}"
    attribute = "rows" if report.step_rows else "layers"
    hidden = f" ({shown} shown; all are in report.{attribute})" if shown < total else ""
    return (
        f"{rows}: {total - faults - unchecked:,} ok, "
        f"{faults:,} at fault, {unchecked:,} unchecked{hidden}. "
        f"Output error: {_number(report.output_error, '.1e')}."
    )


def _shorten(cell: str, row: LayerDiff) -> str:
    """Keep the end of a long cell, and the "update:" or the like that a name starts with."""
    text, part = printable(cell), f"{row.part}:"
    if len(text) <= _NAME_WIDTH:
        return text
    start = f"{part}…" if text.startswith(part) else "…"
    return start + text[len(start) - _NAME_WIDTH :]


def _wrap(text: str, max_lines: int) -> list[str]:
    return textwrap.wrap(printable(text), _WIDTH, max_lines=max_lines, placeholder=" …")
