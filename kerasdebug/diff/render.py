"""A report as one screen of text, as a notebook table, and as JSON."""

import html
import math
import textwrap
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from kerasdebug.diff.records import FAULTS, LayerDiff, Metrics
from kerasdebug.text import count, printable

if TYPE_CHECKING:
    from kerasdebug.diff.report import Report

_TEXT_ROWS = 10
_HTML_ROWS = 40
_RANKED = 3
_WIDTH = 100
_NAME_WIDTH = 36
_COLUMNS = ("#", "layer", "kind", "verdict", "own error", "carried", "of limit")


def headline(report: "Report") -> str:
    """The answer in a sentence."""
    checked = len(report.layers) - len(report.unchecked)
    if (culprit := report.culprit) is not None:
        return f"{culprit.name} {culprit.symptom}: {culprit.cause}"
    if not checked:
        return "No layer could be checked."
    if report.output.verdict in FAULTS:
        return f"No single layer is at fault, but the outputs differ: {report.output.cause}"
    if report.output.verdict == "unchecked":
        return f"No layer is at fault, but the outputs are unchecked: {report.output.cause}"
    agrees = f"The target agrees with the reference in {count(checked, 'layer')}"
    if report.output.cause:
        return f"{agrees}, though {report.output.cause}"
    return f"{agrees} and in the outputs."


def as_text(report: "Report") -> str:
    """Render a report in about 24 lines, whatever the model's size."""
    shown = _most_telling(report, _TEXT_ROWS)
    columns = _columns(report)
    table = [columns, *(tuple(map(_shorten, _cells(layer)[: len(columns)])) for layer in shown)]
    widths = [max(len(row[column]) for row in table) for column in range(len(columns))]
    lines = _wrap(headline(report), 4)
    lines += [printable(f"  reference  {report.reference}")]
    lines += [printable(f"  target     {report.target}"), ""]
    for row in table:
        cells = zip(row, "><<<>>>>", widths, strict=False)
        lines.append("  ".join(f"{cell:{align}{width}}" for cell, align, width in cells))
    lines += ["", *_wrap(_totals(report, len(shown)), 2)]
    lines += _wrap(_ranking(report), 2) + _wrap(report.note, 2)
    if report.unchecked:
        first = report.unchecked[0]
        lines += _wrap(f"{first.name} is unchecked: {first.cause}", 2)
    return "\n".join(lines)


def as_html(report: "Report") -> str:
    """Render a report for a notebook."""
    shown = _most_telling(report, _HTML_ROWS)
    columns = _columns(report)
    rows = ["".join(f"<th>{column}</th>" for column in (*columns, "cause"))]
    for layer in shown:
        style = "text-align:left" + (";font-weight:bold" if layer.verdict in FAULTS else "")
        cells = (*_cells(layer)[: len(columns)], layer.cause)
        rows.append("".join(f'<td style="{style}">{html.escape(cell)}</td>' for cell in cells))
    closing = " ".join(filter(None, (_totals(report, len(shown)), _ranking(report), report.note)))
    return (
        f"<p><b>{html.escape(headline(report))}</b></p>"
        f"<p>reference: {html.escape(str(report.reference))}<br>"
        f"target: {html.escape(str(report.target))}</p>"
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
        "layers": [
            {
                **{key: getattr(layer, key) for key in ("index", "name", "kind", "parent")},
                **{key: getattr(layer, key) for key in ("shape", "dtype", "verdict", "phase")},
                "forward": _metrics_json(layer.forward),
                "backward": layer.backward and _metrics_json(layer.backward),
            }
            for layer in report.layers
        ],
    }


def _metrics_json(metrics: Metrics) -> dict[str, Any]:
    values = {f.name: getattr(metrics, f.name) for f in fields(metrics) if f.name != "difference"}
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }


def _most_telling(report: "Report", limit: int) -> list[LayerDiff]:
    """Pick the faults, a few unchecked layers, the most harmful, and those nearest their limits."""
    healthy = [layer for layer in report.layers if layer.verdict == "ok"]
    healthy.sort(key=lambda layer: -layer.forward.ratio if layer.forward.ratio > 0 else 0)
    culprit = [] if report.culprit is None else [report.culprit]
    ranked = [*culprit, *report.faults, *report.unchecked[:3], *report.by_harm]
    ranked += [*healthy, *report.unchecked[3:]]
    distinct = list({layer.index: layer for layer in ranked}.values())
    return sorted(distinct[:limit], key=lambda layer: layer.index)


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
    return (*_COLUMNS, "harm") if report.by_harm else _COLUMNS


def _ranking(report: "Report") -> str:
    worst = [f"{layer.name} ({layer.harm:.1e})" for layer in report.by_harm[:_RANKED]]
    return f"Most harm to the outputs: {', '.join(worst)}." if worst else ""


def _number(value: float, form: str, unit: str = "") -> str:
    if math.isnan(value):
        return "-"
    return f"{value:g}" if value in (0, math.inf) else f"{value:{form}}{unit}"


def _totals(report: "Report", shown: int) -> str:
    faults, unchecked, total = len(report.faults), len(report.unchecked), len(report.layers)
    phases = "forward and backward" if any(row.backward for row in report.layers) else "forward"
    hidden = f" ({shown} shown; all are in report.layers)" if shown < total else ""
    return (
        f"{count(total, 'layer')}, {phases}: {total - faults - unchecked:,} ok, "
        f"{faults:,} at fault, {unchecked:,} unchecked{hidden}. "
        f"Output error: {_number(report.output_error, '.1e')}."
    )


def _shorten(cell: str) -> str:
    text = printable(cell)
    return text if len(text) <= _NAME_WIDTH else "…" + text[1 - _NAME_WIDTH :]


def _wrap(text: str, max_lines: int) -> list[str]:
    return textwrap.wrap(printable(text), _WIDTH, max_lines=max_lines, placeholder=" …")
