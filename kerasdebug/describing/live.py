"""Describes a live Keras model by running it, as `compare` does, so that both see the same rows."""

import functools
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from kerasdebug.capture.backend import Backend, load_backend
from kerasdebug.capture.calls import Plan
from kerasdebug.capture.entries import as_tensors, declared_inputs, subject_of_input
from kerasdebug.capture.structure import structure_of
from kerasdebug.capture.subject import layers_of
from kerasdebug.capture.watcher import interceptions
from kerasdebug.capture.wiring import Run, links_of, untangled
from kerasdebug.errors import UsageError, brief
from kerasdebug.structure.nodes import Node, Output
from kerasdebug.structure.structure import Structure
from kerasdebug.targets.local import LocalTarget
from kerasdebug.targets.request import Request, eager_defaults

# Two made-up batches: their size, and that of any other open axis. What follows these is open.
_SIZES = ((2, 96), (3, 128))


def describe_model(model: Any, x: Any) -> Structure:
    backend = load_backend()
    if x is None and not declared_inputs(model):
        raise UsageError(
            f"The model {model.name!r} doesn't declare its inputs. Pass a batch: "
            "kerasdebug.describe(model, x)."
        )
    try:
        run = _runner(backend, model, _made_up(model, *_SIZES[0]) if x is None else x)
        with interceptions(backend):
            trace = untangled(backend, run, run(Plan()))
            links, is_complete = links_of(backend, run, trace)
            structure = structure_of(trace, links)
            if x is None:
                other = structure_of(_runner(backend, model, _made_up(model, *_SIZES[1]))(Plan()))
                structure = _with_open_sizes(structure, other)
    except UsageError:
        raise
    except Exception as error:
        inputs, remedy = ("made-up inputs", " Pass a real batch as x.") if x is None else ("x", "")
        raise UsageError(
            f"The model {model.name!r} doesn't run on {inputs} ({brief(error)}).{remedy}"
        ) from error
    notes = () if is_complete else ("Some connections inside layers could not be followed.",)
    return replace(structure, notes=notes)


def _runner(backend: Backend, model: Any, x: Any) -> Run:
    # A graph is built as it is wired, even if it holds a layer that nothing calls.
    if not declared_inputs(model) and not all(layer.built for layer in layers_of(model)):
        with backend.isolated(layers_of(model)):
            model(as_tensors(model, x))
    setup = Request.parse(None, "target").setup(backend, eager_defaults(backend))
    subject = subject_of_input(backend, model, x, False, {})
    return functools.partial(LocalTarget(backend, model, setup).run, subject)


def _made_up(model: Any, examples: int, length: int) -> Any:
    random = np.random.default_rng(0)

    def array(tensor: Any) -> Any:
        shape = [size or (length if axis else examples) for axis, size in enumerate(tensor.shape)]
        if tensor.dtype == "string":
            return keras.ops.convert_to_tensor(np.full(shape, "a").tolist(), "string")
        is_float = keras.backend.is_float_dtype(tensor.dtype)
        values = random.random(shape, np.float32) if is_float else random.integers(0, 2, shape)
        return keras.ops.cast(values, tensor.dtype)

    declared = declared_inputs(model)
    is_single = len(declared) == 1 and isinstance(model, keras.Sequential)
    return keras.tree.map_structure(array, declared[0] if is_single else model.input)


def _with_open_sizes(structure: Structure, other: Structure) -> Structure:
    twins = {node.name: node for node in other.nodes}

    def merged(one: Output, two: Output) -> Output:
        if one.shape is None or two.shape is None or len(one.shape) != len(two.shape):
            return Output(None, one.dtype)
        sizes = zip(one.shape, two.shape, strict=True)
        return Output(tuple(a if a == b else None for a, b in sizes), one.dtype)

    def opened(node: Node) -> Node:
        outputs = twins.get(node.name, node).outputs
        return replace(node, outputs=tuple(map(merged, node.outputs, outputs)))

    return replace(structure, nodes=tuple(map(opened, structure.nodes)))
