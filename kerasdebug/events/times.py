"""Each layer's time, as a summaries file holds it, in both directions."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

import numpy as np
from tensorboard.compat.proto import summary_pb2
from tensorboard.util.tensor_util import make_tensor_proto

from kerasdebug.events.summaries import Value

VERSION = 1
TAG = "kerasdebug/times"
_METADATA = summary_pb2.SummaryMetadata(
    plugin_data=summary_pb2.SummaryMetadata.PluginData(plugin_name="kerasdebug_times")
)


@dataclass(frozen=True)
class LayerTimes:
    """What one trace shows, in seconds per step.

    Attributes:
        first_step: The trace's first step.
        last_step: Its last.
        forward: By row, without its sublayers. A row that no operation names is left out.
        backward: Likewise.
        other: The operations of no layer: the optimizer's, the loss's, and plain ones.
        unnamed: Those to which the compiler left no name.
        merged: For each row whose time counts towards an earlier call of its layer, that call.
        device: Where the operations ran.
        note: Why there are no times, if there are none.
    """

    first_step: int
    last_step: int
    forward: Mapping[str, float] = field(default_factory=dict)
    backward: Mapping[str, float] = field(default_factory=dict)
    other: float = 0.0
    unnamed: float = 0.0
    merged: Mapping[str, str] = field(default_factory=dict)
    device: str = ""
    note: str = ""


def encode(times: LayerTimes) -> Value:
    text = json.dumps({"version": VERSION, **asdict(times)}).encode()
    tensor = make_tensor_proto(np.array(text, dtype=object))
    return Value(tag=TAG, tensor=tensor, metadata=_METADATA)


def holds_times(value: Value) -> bool:
    return bool(value.metadata.plugin_data.plugin_name == _METADATA.plugin_data.plugin_name)


def decode(value: Value) -> LayerTimes:
    """ValueError if it is malformed."""
    try:
        fields = json.loads(value.tensor.string_val[0])
        if fields["version"] > VERSION:
            raise ValueError(f"it has format {fields['version']}. Upgrade kerasdebug to read it")
        return LayerTimes(
            int(fields["first_step"]),
            int(fields["last_step"]),
            {row: float(x) for row, x in fields["forward"].items()},
            {row: float(x) for row, x in fields["backward"].items()},
            float(fields["other"]),
            float(fields["unnamed"]),
            {row: str(first) for row, first in fields["merged"].items()},
            str(fields["device"]),
            str(fields["note"]),
        )
    except (TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{type(error).__name__} in {value.tag!r}") from error
