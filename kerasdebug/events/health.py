"""What a summaries file holds for the health rules, in both directions. TensorBoard ignores it."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from tensorboard.compat.proto import summary_pb2, types_pb2
from tensorboard.util.tensor_util import make_ndarray, make_tensor_proto

from kerasdebug.events.summaries import STATISTICS_PLUGIN, Value
from kerasdebug.stats.findings import Finding
from kerasdebug.stats.snapshot import Numbers, Snapshot

VERSION = 1
_PLUGIN = "kerasdebug_health"
_METADATA = summary_pb2.SummaryMetadata(
    plugin_data=summary_pb2.SummaryMetadata.PluginData(plugin_name=_PLUGIN)
)


class Start:
    """A `fit`, a session or a `SummaryWriter` begins here."""


def start() -> Value:
    return _note("start", {})


def measures(values: Mapping[str, Mapping[str, float]]) -> Value:
    return _note("measures", values)


def finding(found: Finding) -> Value:
    """For what can't be worked out from the statistics again."""
    return _note("finding", {key: x for key, x in asdict(found).items() if key != "run"})


def _note(name: str, content: Mapping[str, Any]) -> Value:
    text = json.dumps({"version": VERSION, name: content}).encode()
    tensor = make_tensor_proto(np.array(text, dtype=object))
    return Value(tag=f"kerasdebug/{name}", tensor=tensor, metadata=_METADATA)


def decode(value: Value, snapshot: Snapshot) -> Finding | Start | None:
    """Add a value to its step's snapshot, or give what it is. ValueError if it is malformed."""
    plugin = value.metadata.plugin_data.plugin_name
    try:
        if plugin == "scalars":
            snapshot.scalars[value.tag] = _scalar(value.tensor)
        elif plugin == STATISTICS_PLUGIN:
            numbers = Numbers(*_row(value.tensor)[: len(Numbers._fields)])
            if not numbers.size >= 0:
                raise ValueError(f"a size of {numbers.size}")
            snapshot.add_tensor(value.tag.removesuffix("/statistics"), numbers)
        elif plugin == _PLUGIN:
            return _decode_note(json.loads(value.tensor.string_val[0]), snapshot)
    except (TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{type(error).__name__} in {value.tag!r}") from error
    return None


def _scalar(tensor: Any) -> float:
    """`make_ndarray` would take half the time of reading a run."""
    return float(tensor.float_val[0] if len(tensor.float_val) == 1 else make_ndarray(tensor))


def _row(tensor: Any) -> list[float]:
    if tensor.dtype == types_pb2.DT_DOUBLE and (content := tensor.tensor_content):
        numbers: list[float] = np.frombuffer(content, "<f8").tolist()
        return numbers
    return [*map(float, make_ndarray(tensor))]


def _decode_note(note: Any, snapshot: Snapshot) -> Finding | Start | None:
    if note["version"] > VERSION:
        raise ValueError(f"it has format {note['version']}. Upgrade kerasdebug to read it")
    for name, values in note.get("measures", {}).items():
        snapshot.add_measures({name: {key: float(x) for key, x in values.items()}})
    if (found := note.get("finding")) is not None:
        layer = None if found["layer"] is None else str(found["layer"])
        texts = str(found["evidence"]), str(found["advice"])
        losses = tuple((int(step), float(loss)) for step, loss in found.get("losses", ()))
        return Finding(str(found["kind"]), layer, int(found["step"]), *texts, losses=losses)
    return Start() if "start" in note else None
