"""A Keras model from its config, as Keras 2 or 3 wrote it. No class of the user's is needed."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kerasdebug.errors import UsageError
from kerasdebug.structure.keras_settings import settings_of
from kerasdebug.structure.keras_shapes import infer_outputs
from kerasdebug.structure.nodes import (
    Names,
    Node,
    Output,
    Shape,
    Source,
    require_within_limits,
    sources_first,
)
from kerasdebug.structure.structure import Structure

Entry = Mapping[str, Any]


class PathPart(NamedTuple):
    """A layer on the way down from the model: its name, and its group in a .keras file."""

    name: str
    group: str


WeightFinder = Callable[[Sequence[PathPart]], Sequence[Shape]]


class _SavedTensor(NamedTuple):
    layer: str
    call: int
    output: int
    stated: Output | None = None


@dataclass(frozen=True)
class _ConfigCall:
    entry: Entry
    inputs: Sequence[_SavedTensor]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] | None = None


def read_config(model: Any, format: str, weights: WeightFinder = lambda path: ()) -> Structure:
    if not isinstance(model, dict) or not (model.get("class_name") and "config" in model):
        raise UsageError("its JSON is not the config of a Keras model")
    if isinstance(model["config"], list):  # Sequential, before Keras 2.2.
        model = {**model, "config": {"layers": model["config"]}}
    builder = _Builder(weights)
    notes: tuple[str, ...] = ()
    if _is_graph(model):
        outputs = builder.add_graph(model, None, None, ())
    else:
        inputs = builder.add_inputs(_built_shapes(model))
        name = str(model["config"].get("name", "model"))
        outputs = [builder.add_layer(_ConfigCall(model, ()), inputs, name, None, ())]
        notes = ("A subclassed model's file has no graph. Use kerasdebug.describe(model, x).",)
    return Structure(builder.finished(), tuple(outputs), format, notes)


class _Builder:
    def __init__(self, weights: WeightFinder) -> None:
        self._weights = weights
        self._nodes: list[Node] = []
        self._entries: dict[int, Entry] = {}
        self._stated: dict[int, dict[int, Output]] = {}
        self._names = Names()

    def add_inputs(
        self, shapes: Sequence[Any], name: str = "input", dtype: str = ""
    ) -> list[Source]:
        for shape in shapes:
            outputs = (Output(_shape(shape), dtype),)
            self._nodes.append(Node(self._names.claim(name), "Input", (), outputs, is_input=True))
        return [Source(len(self._nodes) - len(shapes) + at) for at in range(len(shapes))]

    def add_graph(
        self,
        model: Entry,
        given: Sequence[Source] | None,
        row: str | None,
        path: Sequence[PathPart],
    ) -> list[Source]:
        """Add the layers of a functional or Sequential model, and give its results."""
        require_within_limits(len(self._nodes), len(path))
        is_functional = "input_layers" in model["config"]
        calls, inputs, outputs = (_functional if is_functional else _sequential)(model)
        if given is None:
            given = [self._add_input(calls[tensor[:2]].entry) for tensor in inputs]
        results = {tensor[:2]: source for tensor, source in zip(inputs, given, strict=False)}

        def source_of(tensor: _SavedTensor) -> Source:
            place, output = results[tensor[:2]]
            source = Source(place, output + tensor.output)
            if tensor.stated:
                known = self._stated.setdefault(source.place, {})
                if tensor.stated.dtype or source.output not in known:
                    known[source.output] = tensor.stated
            return source

        groups = _groups(model["config"]["layers"])
        for key in _running_order(calls, outputs):
            call, name = calls[key], key[0]
            if call.entry["class_name"] != "InputLayer":
                full_name = name if row is None else f"{row}/{name}"
                below = (*path, PathPart(name, groups.get(name, "?")))
                sources = list(map(source_of, call.inputs))
                results[key] = self.add_layer(call, sources, full_name, row, below)
        return list(map(source_of, outputs))

    def add_layer(
        self,
        call: _ConfigCall,
        inputs: Sequence[Source],
        name: str,
        parent: str | None,
        path: Sequence[PathPart],
    ) -> Source:
        node = Node(
            self._names.claim(name), str(call.entry["class_name"]), tuple(inputs), parent=parent
        )
        if _is_graph(call.entry):
            node = replace(node, inputs=tuple(self.add_graph(call.entry, inputs, node.name, path)))
        else:
            settings = settings_of(call.entry["config"], call.args, call.kwargs)
            node = replace(node, settings=settings, weights=tuple(self._weights(path)))
            self._entries[len(self._nodes)] = call.entry
        self._nodes.append(node)
        return Source(len(self._nodes) - 1)

    def finished(self) -> tuple[Node, ...]:
        """Fill in the outputs. A file states a tensor's shape only where a layer takes it."""
        nodes, stated = self._nodes, self._stated
        for place in reversed(range(len(nodes))):
            if place not in self._entries:
                for at, source in enumerate(nodes[place].inputs):
                    if tensor := stated.get(place, {}).get(at):
                        stated.setdefault(source.place, {}).setdefault(source.output, tensor)
        for place, node in enumerate(nodes):
            if node.is_input:
                continue
            outputs = [dict(enumerate(nodes[p].outputs)).get(at, Output()) for p, at in node.inputs]
            if place in self._entries:
                known = stated.get(place, {})
                require_within_limits(max(known, default=0), 0)
                config = self._entries[place]["config"]
                is_whole = list(known) == [0] and known[0].dtype and not config.get("return_state")
                guesses = (
                    []
                    if is_whole
                    else infer_outputs(self._entries[place], outputs, bool(node.weights))
                )
                merged = dict(enumerate(guesses))
                for at, tensor in known.items():
                    merged[at] = Output(tensor.shape, tensor.dtype or merged.get(at, tensor).dtype)
                outputs = [merged.get(at, Output()) for at in range(max(merged) + 1)]
            nodes[place] = replace(node, outputs=tuple(outputs))
        return tuple(nodes)

    def _add_input(self, entry: Entry) -> Source:
        config = entry["config"]
        shape = config.get("batch_shape", config.get("batch_input_shape"))
        return self.add_inputs([shape], _name(entry), str(config.get("dtype") or ""))[0]


_Graph = tuple[dict[tuple[str, int], _ConfigCall], list[_SavedTensor], list[_SavedTensor]]


def _functional(model: Entry) -> _Graph:
    config = model["config"]
    entries = {_name(entry): entry for entry in config["layers"]}
    wiring = [[e.get("inbound_nodes") for e in entries.values()], config["output_layers"]]
    # Where a tensor is a plain list, the calls of a nested model may be counted from 1.
    listed = {tensor[:2] for tensor in _tensors(wiring, entries) if tensor.stated is None}
    is_keras_2 = not any(tensor.stated for tensor in _tensors(wiring, entries))

    def tensors(nest: Any) -> list[_SavedTensor]:
        return [t._replace(call=t.call - starts_at_one(t)) for t in _tensors(nest, entries)]

    def starts_at_one(tensor: _SavedTensor) -> bool:
        inner = entries[tensor.layer]
        may = "input_layers" in inner["config"] or (is_keras_2 and _is_graph(inner))
        return may and tensor.stated is None and (tensor.layer, 0) not in listed

    calls = {}
    for name, entry in entries.items():
        for number, node in enumerate(entry.get("inbound_nodes") or [{}]):
            if isinstance(node, dict):
                args, kwargs = node.get("args", ()), node.get("kwargs", {})
            else:
                first = node if isinstance(node[0], str) else node[0]
                extra = first[3] if isinstance(first, list) and len(first) == 4 else {}
                args, kwargs = (), {k: v for k, v in extra.items() if not tensors(v)}
            calls[name, number] = _ConfigCall(entry, tensors(node), args, kwargs)
    return calls, tensors(config["input_layers"]), tensors(config["output_layers"])


def _sequential(model: Entry) -> _Graph:
    entries = list(model["config"]["layers"])
    if not entries or entries[0]["class_name"] != "InputLayer":
        first = entries[0]["config"] if entries else {}
        shape = first.get("batch_input_shape") or next(iter(_built_shapes(model)), None)
        entries.insert(0, {"class_name": "InputLayer", "config": {"batch_shape": shape}})
    calls: dict[tuple[str, int], _ConfigCall] = {}
    counts: Counter[str] = Counter()
    chain: list[_SavedTensor] = []
    for entry in entries:
        name, shapes = _name(entry), _built_shapes(entry)
        stated = Output(_shape(shapes[0])) if len(shapes) == 1 and not counts[name] else None
        calls[name, counts[name]] = _ConfigCall(
            entry, [t._replace(stated=stated) for t in chain[-1:]]
        )
        chain.append(_SavedTensor(name, counts[name], 0))
        counts[name] += 1
    return calls, chain[:1], chain[-1:]


def _running_order(
    calls: Mapping[tuple[str, int], _ConfigCall], outputs: Sequence[_SavedTensor]
) -> list[tuple[str, int]]:
    """Keras runs the calls that are farthest from the outputs first, and so numbers the rows."""
    depths: dict[tuple[str, int], int] = {}
    layer_depths: dict[str, int] = {}
    ends = [tensor[:2] for tensor in outputs]
    for key in reversed(sources_first(ends, lambda key: (t[:2] for t in calls[key].inputs))):
        depth = max(depths.get(key, 0), layer_depths.get(key[0], 0))
        depths[key] = layer_depths[key[0]] = depth
        for tensor in calls[key].inputs:
            depths[tensor[:2]] = max(depth + 1, depths.get(tensor[:2], 0))
    return sorted(depths, key=lambda key: -depths[key])


def _tensors(nest: Any, layers: Mapping[str, Entry]) -> Iterator[_SavedTensor]:
    if isinstance(nest, dict) and nest.get("class_name") == "__keras_tensor__":
        config = nest["config"]
        layer, call, output = config["keras_history"]
        yield _SavedTensor(
            layer, call, output, Output(_shape(config["shape"]), str(config["dtype"]))
        )
    elif isinstance(nest, dict):
        for key in sorted(nest):
            yield from _tensors(nest[key], layers)
    elif isinstance(nest, list):
        if [*map(type, nest[:3])] == [str, int, int] and nest[0] in layers:
            yield _SavedTensor(*nest[:3])
        for item in nest:
            yield from _tensors(item, layers)


def _groups(entries: Sequence[Entry]) -> dict[str, str]:
    """A .keras file keeps each layer's weights under its class's name and a count."""
    counts: Counter[str] = Counter()
    groups: dict[str, str] = {}
    for entry in entries:
        # The file stores a plain operation with one of these module names. Neither is imported.
        is_operation = str(entry.get("module")).startswith(("keras.ops", "keras.src.ops"))
        if not is_operation and _name(entry) not in groups:
            words = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", entry["class_name"]))
            kind = re.sub(r"([a-z])([A-Z])", r"\1_\2", words).lower()
            groups[_name(entry)] = f"{kind}_{counts[kind]}" if counts[kind] else kind
            counts[kind] += 1
    return groups


def _is_graph(entry: Entry) -> bool:
    config = entry["config"]
    return "layers" in config and ("input_layers" in config or entry["class_name"] == "Sequential")


def _name(entry: Entry) -> str:
    return str(entry.get("name") or entry["config"].get("name") or "input")


def _built_shapes(entry: Entry) -> list[Any]:
    shape = (entry.get("build_config") or {}).get("input_shape")
    shapes = list(shape.values()) if isinstance(shape, dict) else shape or []
    is_one = shapes and not any(isinstance(size, list | dict) for size in shapes)
    return [shapes] if is_one else [each for each in shapes if isinstance(each, list)]


def _shape(sizes: Any) -> Shape | None:
    if isinstance(sizes, dict):  # A tuple, as Keras 2 and early Keras 3 tagged it.
        sizes = sizes.get("items") or sizes["config"]["value"]
    return None if sizes is None else tuple(None if s is None else int(s) for s in sizes)
