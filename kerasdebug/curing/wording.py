"""What a cure tells its user."""

import keras

from kerasdebug.capture.calls import ROOT, Call
from kerasdebug.capture.subject import Subject, is_keras_code, layers_of
from kerasdebug.curing.layers import LayerGraph
from kerasdebug.diff.render import headline
from kerasdebug.diff.report import Report
from kerasdebug.targets.precision import own_policy
from kerasdebug.text import count

_LISTED_LAYERS = 3


def summary(graph: LayerGraph, keep: list[str], target: str, before: Report, after: Report) -> str:
    """Return the answer in a sentence or two."""
    if not after.ok:
        return f"The search found a cure for {target}, but its file fails. {headline(after)}"
    if not keep:
        return f"No cure is needed for {target}. {headline(after)}"
    culprit = before.culprit
    fault = f"{culprit.name} {culprit.symptom}" if culprit else "the outputs differ"
    layers = count(len(graph.outermost(keep)), "layer")
    answer = f"Keep {layers} in float32, and the check on {target} passes. Otherwise, {fault}."
    if after.output.cause:  # A model can pass and still be far off, which mustn't go unsaid.
        harmful = ", ".join(row.name for row in after.by_harm[:_LISTED_LAYERS])
        answer += f" Even so, {after.output.cause}"
        answer += f" The most harmful layers left are {harmful}." if harmful else ""
    return answer


def changes(graph: LayerGraph, keep: list[str], precision: str | None) -> list[str]:
    """Return the lines of code that make the cure."""
    if not keep:
        return []
    calls = graph.outermost(keep)
    if precision is None:
        kinds = {x.name: type(x.operation).__name__ for x in calls}
        listed = (f'    "{x}",  # {kinds.get(x, "its own code")}' for x in keep)
        return ["keep_float32 = [", *listed, "]"]
    lines = [f'keras.config.set_dtype_policy("{precision}")  # before the model is made']
    lines += map(_constructor, calls)
    ids = graph.ids(keep)
    for call in graph.calls.values():
        if isinstance(call.operation, keras.Sequential) and id(call.operation) in ids:
            name = "model" if call.name == ROOT else f'model.get_layer("{call.name}")'
            lines.append(f'{name}.dtype_policy = "float32"  # or the Sequential rounds its inputs')
    return list(dict.fromkeys(lines))


def _constructor(call: Call) -> str:
    layer, kind = call.operation, type(call.operation).__name__
    if call.name == ROOT:
        return f'{kind}(..., dtype="float32")  # the model itself, but not the layers in it'
    remarks = [f"in {call.parent}"] if call.parent else []
    if len(layers_of(layer)) > 1 and not is_keras_code(type(layer)):
        remarks.append("and each layer that it holds")
    line = f'{kind}(..., name="{layer.name}", dtype="float32")'
    return f"{line}  # {', '.join(remarks)}" if remarks else line


def own_dtypes(graph: LayerGraph, keep: list[str], precision: str | None) -> list[str]:
    """For a model that is in 16 bits already, say how the cure differs from its own dtypes."""
    policies = {
        name: own_policy(call.operation)
        for name, call in graph.calls.items()
        if isinstance(call.operation, keras.Layer) and not call.is_graph and name != ROOT
    }
    if precision is None or precision not in policies.values():
        return []
    kept = graph.ids(keep)
    wide = [name for name, policy in policies.items() if policy == "float32"]
    found = []
    if keep and kept <= graph.ids(wide):
        found.append(
            "Your model already has this cure. The figures before it are those of every layer in "
            f"{precision}."
        )
    if narrowed := [name for name in wide if id(graph.calls[name].operation) not in kept]:
        found.append(
            f"Your model also has {count(len(narrowed), 'other layer')} in float32 "
            f"({', '.join(narrowed[:_LISTED_LAYERS])}). The check passes with them in {precision}, "
            "so the cure does not keep them."
        )
    return found


def notes(subject: Subject, precision: str | None, has_labels: bool, no_file: str) -> list[str]:
    """Return what the figures leave out, in sentences."""
    if precision is None:
        inputs = (value for slot, value in subject.inputs.items() if slot.role == "in")
        shapes = " and ".join(str(tuple(value.shape)) for value in inputs)
        return [
            "The Keras model needs no change. The .tflite file is calibrated on this batch, and "
            f"takes inputs of its shape, {shapes}."
        ]
    found = [f"There is no file to save, so change the model's code. {no_file}"] if no_file else []
    if precision.startswith("mixed_"):
        found.append("The size is that of the weights, which a mixed policy stores in float32.")
    return (
        found
        if has_labels
        else [*found, "Only inference was checked: give labels to check training too."]
    )
