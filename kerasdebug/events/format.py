"""The timeline's stored format, in both directions. docs/storage.md describes it."""

import json
import operator
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from kerasdebug.arrays import Array
from kerasdebug.diff.records import LayerDiff, Metrics, Part, Side, SideName, Verdict
from kerasdebug.diff.report import Report
from kerasdebug.version import __version__

VERSION = 1
PLUGIN_NAME = "kerasdebug"
FILE_SUFFIX = ".kerasdebug-diff"

# A verdict is stored as its place here, so that the worse of two is the larger.
VERDICTS: tuple[Verdict, ...] = ("ok", "unchecked", "precision", "wrong", "nonfinite")
FIRST_FAULT_CODE = VERDICTS.index("precision")

_RATIOS = ("rms_ratio", "scale_ratio", "channel_ratio", "element_ratio")
_NUMBERS = ("own_error", "carried_error", "limit", *_RATIOS, "max_abs_error", "harm")
_numbers_of = operator.attrgetter(*_NUMBERS)
_ABSENT = (np.nan,) * (1 + len(_NUMBERS))
_LEAST_COLUMNS = 9  # Columns are added at the end without raising the version.
_NO_DIFFERENCE = np.zeros((0, 0), np.float32)
_DTYPES = {"<f4": types_pb2.DT_FLOAT, "<i4": types_pb2.DT_INT32}

# The rows of an overview: what a reader keeps in memory of each row in each check.
OVERVIEW = ("verdict", "own_error", "carried_error", "limit", "ratio")


class FormatError(ValueError):
    """A record with sound checksums holds something other than this format."""


class NewerFormat(FormatError):
    """A later release wrote this file."""


@dataclass(frozen=True)
class HeaderRow:
    """What the header says of one row. A check may overrule its shape and dtype."""

    index: int
    name: str
    kind: str
    parent: str | None
    shape: tuple[int, ...]
    dtype: str
    line: str
    inputs: tuple[str, ...]
    part: Part


@dataclass(frozen=True, eq=False)
class Header:
    """What many checks share. Each check names its header by `key`."""

    key: int
    reference: Side
    target: Side
    layers: tuple[HeaderRow, ...]
    step_rows: tuple[HeaderRow, ...]
    tensors: str
    not_compared: tuple[str, ...]

    @property
    def rows(self) -> tuple[HeaderRow, ...]:
        return self.layers + self.step_rows

    def tables(self, name: str) -> dict[str, slice]:
        """Give the tables that hold a phase or "output", and the rows that each one is for.

        The step's other rows have tables of their own, which a reader that knows only layers skips.
        """
        if name == "output":
            return {name: slice(0, 1)}
        layers, step_rows = len(self.layers), len(self.step_rows)
        rest = {f"step/{name}": slice(layers, layers + step_rows)} if step_rows else {}
        return {name: slice(0, layers), **rest}

    def fits(self, report: Report) -> bool:
        """Whether a report can be stored under this header."""
        sides = (self.reference, self.target) == (report.reference, report.target)
        rows = [*map(_identity, self.rows)] == [*map(_identity, report.rows)]
        return sides and rows and self.not_compared == tuple(report.not_compared)


_identity = operator.attrgetter("index", "name", "kind", "parent", "part")


def make_header(report: Report, tensors: str) -> tuple[Header, str]:
    """Describe a report's sides and rows. Give the header and its stored text."""
    fields = {
        "version": VERSION,
        "kerasdebug": __version__,
        "reference": _side_fields(report.reference),
        "target": _side_fields(report.target),
        "tensors": tensors,
        "layers": [_row_fields(row) for row in report.layers],
        "graph": [[row.line, row.inputs] for row in report.layers],
        "step_rows": [[row.part, *_row_fields(row)] for row in report.step_rows],
        "not_compared": report.not_compared,
    }
    text = _dumps(fields)
    return _decode_header(text.encode()), text


def header_event(text: str, step: int) -> event_pb2.Event:
    """Wrap a header's text. Its data class makes TensorBoard show our tab."""
    event = event_pb2.Event(wall_time=time.time(), step=step)
    _add_text(event, "header", text).metadata.data_class = summary_pb2.DATA_CLASS_TENSOR
    return event


def check_event(
    header: Header, step: int, report: Report, closing: bool, tensors: Mapping[str, Any]
) -> event_pb2.Event:
    """Encode one check. `tensors` says where its full tensors are."""
    event = event_pb2.Event(wall_time=time.time(), step=step)
    parts: dict[str, Sequence[Metrics | None]] = {
        "forward": [row.forward for row in report.rows],
        "output": [report.output],
    }
    if any(row.backward for row in report.rows):
        parts["backward"] = [row.backward for row in report.rows]
    details = {
        "shapes": {
            place: [[*map(int, row.shape)], row.dtype]
            for place, (row, known) in enumerate(zip(report.rows, header.rows, strict=True))
            if row.shape != known.shape or row.dtype != known.dtype
        },
        "notes": {
            table: _add_metrics(event, table, metrics[rows])
            for name, metrics in parts.items()
            for table, rows in header.tables(name).items()
        },
        "tensors": tensors,
        "faults": {
            place: [row.source, row.source_code, row.wrong_side]
            for place, row in enumerate(report.rows)
            if row.source or row.wrong_side
        },
        **({"note": report.note} if report.note else {}),
    }
    _add_text(event, "check", _dumps({"header": header.key, "closing": bool(closing)}))
    _add_text(event, "details", _dumps(details))
    return event


class StoredCheck:
    """One check as it was read, decoded only as far as it is asked for."""

    def __init__(self, step: int, tensors: Mapping[str, Any]) -> None:
        self.step = step
        self._tensors = tensors
        fields = json.loads(tensors["check"].string_val[0])
        self.header_key = int(fields["header"])
        self.closing = bool(fields["closing"])

    def overviews(self, header: Header) -> dict[str, Array]:
        """Give an OVERVIEW × rows matrix for "forward", "output" and perhaps "backward"."""
        with _decoding():
            return {
                name: np.hstack([_overview(self._table(*x)) for x in header.tables(name).items()])
                for name in self._parts()
            }

    def contents(self, header: Header) -> tuple[list[LayerDiff], Metrics, Mapping[str, Any], str]:
        """Give the rows, the outputs' metrics, where the full tensors are, and the note."""
        with _decoding():
            details = json.loads(self._tensors["details"].string_val[0])
            parts: dict[str, dict[int, Metrics]] = {name: {} for name in self._parts()}
            for name, found in parts.items():
                for table, places in header.tables(name).items():
                    found |= self._metrics(table, places, details["notes"][table])
            rows = []
            for place, row in enumerate(header.rows):
                shape, dtype = details["shapes"].get(str(place), (row.shape, row.dtype))
                backward = parts.get("backward", {}).get(place)
                metrics = parts["forward"][place], backward
                rows.append(
                    LayerDiff(
                        row.index,
                        row.name,
                        row.kind,
                        row.parent,
                        *metrics,
                        _shape(shape),
                        str(dtype),
                        row.line,
                        row.inputs,
                        row.part,
                        **_fault_fields(
                            details.get("faults", {}).get(str(place), (None, "", None))
                        ),
                    )
                )
            return (
                rows,
                parts["output"][0],
                dict(details["tensors"]),
                str(details.get("note", "")),
            )

    def _parts(self) -> list[str]:
        return ["forward", "output"] + ["backward"] * ("backward/metrics" in self._tensors)

    def _array(self, tag: str, dtype: str) -> Array:
        tensor = self._tensors[tag]
        shape = [dimension.size for dimension in tensor.tensor_shape.dim]
        return np.frombuffer(tensor.tensor_content, dtype).reshape(shape)

    def _table(self, name: str, places: slice) -> Array:
        table = self._array(f"{name}/metrics", "<f4")
        count = places.stop - places.start
        if table.ndim != 2 or len(table) != count or table.shape[1] < _LEAST_COLUMNS:
            raise FormatError(f"{name}/metrics has the shape {table.shape}")
        if (np.abs(table[:, 0] - 2) > 2).any():
            raise FormatError(f"{name}/metrics holds an unknown verdict")
        return table

    def _metrics(self, name: str, places: slice, notes: Mapping[str, Any]) -> dict[int, Metrics]:
        rows = self._table(name, places)[:, : len(_ABSENT)].tolist()
        shapes = self._array(f"{name}/difference_shapes", "<i4").tolist()
        values = self._array(f"{name}/difference", "<f4")
        found, start = {}, 0
        for place, ((code, *numbers), (height, width)) in enumerate(zip(rows, shapes, strict=True)):
            difference = values[start : start + height * width].reshape(height, width)
            start += height * width
            if code >= 0:
                nonfinite, symptom, cause = notes.get(str(place), (0, "", ""))
                found[places.start + place] = Metrics(
                    VERDICTS[int(code)],
                    **dict(zip(_NUMBERS, numbers, strict=False)),
                    nonfinite=int(nonfinite),
                    symptom=str(symptom),
                    cause=str(cause),
                    difference=difference,
                )
        return found


def decode(payload: bytes) -> Header | StoredCheck | None:
    """Decode a record. An event that is not ours, such as a file's first, gives None."""
    with _decoding():
        event = event_pb2.Event.FromString(payload)
        tensors = {value.tag: value.tensor for value in event.summary.value}
        if "header" in tensors:
            return _decode_header(tensors["header"].string_val[0])
        return StoredCheck(event.step, tensors) if "check" in tensors else None


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        DecodeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise FormatError(f"{type(error).__name__}: {error!s:.80}") from error


def _decode_header(text: bytes) -> Header:
    fields = json.loads(text)
    if fields["version"] > VERSION:
        raise NewerFormat(
            f"it has format version {fields['version']}, and this release reads up to {VERSION}. "
            "Upgrade kerasdebug to read it"
        )
    graph = fields.get("graph") or [("", ())] * len(fields["layers"])
    layers = tuple(map(_row, fields["layers"], graph))
    step_rows = tuple(_row(row, ("", ()), part) for part, *row in fields.get("step_rows", ()))
    not_compared = tuple(map(str, fields.get("not_compared", ())))
    sides = _side(fields["reference"]), _side(fields["target"])
    return Header(zlib.crc32(text), *sides, layers, step_rows, str(fields["tensors"]), not_compared)


def _row_fields(row: LayerDiff) -> list[Any]:
    return [int(row.index), row.name, row.kind, row.parent, [*map(int, row.shape)], row.dtype]


def _row(fields: Sequence[Any], wiring: Sequence[Any], part: Part = "layer") -> HeaderRow:
    if part not in get_args(Part):
        raise FormatError(f"a row has the unknown part {part!r:.40}")
    index, name, kind, parent, shape, dtype, *_ = fields
    line, inputs, *_ = wiring
    identity = int(index), str(name), str(kind), parent and str(parent)
    return HeaderRow(*identity, _shape(shape), str(dtype), str(line), tuple(map(str, inputs)), part)


def _fault_fields(fields: Sequence[Any]) -> dict[str, Any]:
    source, code, side, *_ = fields
    side = side if side in get_args(SideName) else None
    return {"source": str(source) if source else None, "source_code": str(code), "wrong_side": side}


def _side_fields(side: Side) -> dict[str, Any]:
    return {**vars(side), "versions": {name: str(text) for name, text in side.versions.items()}}


def _side(fields: Mapping[str, Any]) -> Side:
    versions = {name: str(text) for name, text in fields["versions"].items()}
    return Side(str(fields["words"]), str(fields["detail"]), str(fields["hardware"]), versions)


def _shape(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, sizes))


def _overview(table: Array) -> Array:
    columns = np.ascontiguousarray(table.T)
    return np.concatenate([columns[:4], np.fmax.reduce(columns[4:8], keepdims=True)])


def _add_metrics(
    event: event_pb2.Event, name: str, metrics: Sequence[Metrics | None]
) -> dict[int, tuple[int, str, str]]:
    """Add one part's tensors to an event, and give what numbers can't hold."""
    table = [(VERDICTS.index(m.verdict), *_numbers_of(m)) if m else _ABSENT for m in metrics]
    differences = [m.difference if m else _NO_DIFFERENCE for m in metrics]
    shapes = np.array([difference.shape for difference in differences], "<i4").reshape(-1, 2)
    with np.errstate(over="ignore"):
        numbers = np.array(table, "<f4").reshape(-1, len(_ABSENT))
        values = np.concatenate([_NO_DIFFERENCE, *differences], axis=None).astype("<f4")
    _add_array(event, f"{name}/metrics", numbers)
    _add_array(event, f"{name}/difference", values)
    _add_array(event, f"{name}/difference_shapes", shapes)
    return {
        place: (int(m.nonfinite), m.symptom, m.cause)
        for place, m in enumerate(metrics)
        if m and (m.nonfinite or m.symptom or m.cause)
    }


def _add_value(event: event_pb2.Event, tag: str, dtype: int) -> Any:
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = PLUGIN_NAME
    value.tensor.dtype = dtype
    return value


def _add_text(event: event_pb2.Event, tag: str, text: str) -> Any:
    value = _add_value(event, tag, types_pb2.DT_STRING)
    value.tensor.string_val.append(text.encode())
    return value


def _add_array(event: event_pb2.Event, tag: str, array: Array) -> None:
    tensor = _add_value(event, tag, _DTYPES[array.dtype.str]).tensor
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    tensor.tensor_content = array.tobytes()


def _dumps(fields: Mapping[str, Any]) -> str:
    return json.dumps(fields, separators=(",", ":"))
