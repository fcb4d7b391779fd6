"""`record`: keeps one pass of a model in a file."""

import contextlib
import functools
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import Backend, is_dense, load_backend
from kerasdebug.capture.calls import Slot, Tensor, Trace
from kerasdebug.capture.entries import as_tensors, build_for_input, has_custom_step
from kerasdebug.capture.generators import own_generators_restored
from kerasdebug.capture.objective import Objective, objective_of_batch
from kerasdebug.capture.subject import Subject, writable_variables
from kerasdebug.capture.watcher import interceptions
from kerasdebug.capture.wiring import untangled
from kerasdebug.checker.backward.flow import Flow
from kerasdebug.checker.backward.runner import BackwardRunner
from kerasdebug.checker.batches import require_labels_fit, subject_of, whole_batch
from kerasdebug.checker.memory import Memory
from kerasdebug.checker.passes import Passes
from kerasdebug.checker.sides import Sides, run_reference
from kerasdebug.checker.step.runner import Step, StepRunner
from kerasdebug.diff.judging.limits import Limits
from kerasdebug.diff.judging.outcomes import OK, Outcome
from kerasdebug.diff.judging.questions import RerunFailed
from kerasdebug.errors import UsageError
from kerasdebug.other_libraries import other_library_of, require_keras_model
from kerasdebug.paths import local_path
from kerasdebug.progress import progress
from kerasdebug.recording.configs import config_of, defaults_of
from kerasdebug.recording.contents import Recording
from kerasdebug.recording.file import write_recording
from kerasdebug.recording.machine import machine_of
from kerasdebug.recording.places import setup_of
from kerasdebug.recording.step_recorder import StepRecorder
from kerasdebug.targets.local import PLAIN, LocalTarget
from kerasdebug.targets.recorded.contents import RecordedPass, RecordedVariable, recorded_calls
from kerasdebug.targets.recorded.settings import settings_as_json
from kerasdebug.targets.worker.draws import with_portable_draws


def record(
    model: Any,
    x: Any,
    path: str | os.PathLike[str],
    *,
    y: Any = None,
    sample_weight: Any = None,
    setup: str | None = None,
    training: bool | None = None,
) -> Path:
    """Run a model on one batch, and write each layer's values to a file for `verify`.

    The file holds the batch and the weights, so share it as you would share those. The model is
    left as it was.

    Example:
        kerasdebug.record(model, x, "laptop.kdrec", y=y)  # on one machine
        print(kerasdebug.verify("laptop.kdrec"))  # on the other

    Args:
        model: A Keras model. A Keras 2 model (`tf_keras`) is recorded for inference, on the CPU.
        x: One batch: whatever `model(x)` takes.
        path: The file to write. It is replaced only when the new one is whole.
        y: The labels. With them, one whole training step of a compiled model is recorded: the
            gradients, the loss terms, metrics, updates and layer state too.
        sample_weight: The examples' weights in that step, as `fit` takes them.
        setup: Words such as "cpu+eager+float32". Parts left out are as `fit` runs the model here.
        training: Whether layers run in training mode. They do with `y`, and by default only then.

    Returns:
        The file's path.

    Raises:
        UsageError: An argument is wrong, the model doesn't run, or the file can't be written.
    """
    destination = local_path(path, "path")
    if destination.is_dir():
        raise UsageError(f"{destination} is a folder. Name a file, such as 'model.kdrec'.")
    if other_library_of(model) == "Keras 2":
        if y is not None or sample_weight is not None or setup is not None or training:
            raise UsageError(
                "A Keras 2 model is recorded for inference, eagerly and on the CPU. Leave y=, "
                "sample_weight=, setup= and training= out."
            )
        recording = _of_keras_2(model, x)
    else:
        require_keras_model(model, "record")
        require_labels_fit(model, y, sample_weight)
        backend = with_portable_draws(load_backend())
        place = LocalTarget(backend, model, setup_of(backend, model, setup, "setup"))
        if place.setup.engine:
            raise UsageError(
                f"setup={setup!r} names another backend. Record with KERAS_BACKEND="
                f"{place.setup.engine} instead."
            )
        build_for_input(backend, model, x)
        batch = whole_batch(model, x, y, sample_weight)
        with progress("recording the model"):
            recording = _of_keras_3(backend, place, model, batch, y is not None, bool(training))
    with progress(f"writing {destination.name}"):
        write_recording(recording, destination)
    return destination


def _of_keras_2(model: Any, x: Any) -> Recording:
    from kerasdebug.targets.recorded.keras2 import as_arrays, record_keras_2

    x = as_arrays(x)
    recorded, config = record_keras_2(model, x), None
    with contextlib.suppress(Exception):  # A custom layer needn't have a config.
        config = json.loads(model.to_json())
    defaults = defaults_of(None, [x for x in model.submodules if hasattr(x, "get_config")])
    return Recording(recorded, (x,), False, machine_of(recorded), config, defaults=defaults)


def _of_keras_3(
    backend: Backend, place: LocalTarget, model: Any, batch: Any, has_labels: bool, training: bool
) -> Recording:
    training |= has_labels
    subject = subject_of(backend, model, batch, has_labels, training)
    arrays = _as_arrays(backend, batch if has_labels else (as_tensors(model, batch),))
    probe, memory = LocalTarget(backend, model, PLAIN), Memory(backend)
    objective = objective_of_batch(backend, model, batch, {}) if has_labels else None
    runner = None
    if has_labels and not has_custom_step(model):
        runner = StepRunner(backend, model, Limits())
        operations = runner.prepare(Step(batch, is_the_users=True), objective)
        subject = replace(subject, step_operations=operations)
    with own_generators_restored(subject.layers), interceptions(backend):
        plain = memory.keep(run_reference(place, subject))
        memory.measure(subject, plain)
        place.require_really_ran(plain, "model")
        wired = untangled(backend, functools.partial(probe.run, subject), plain)
        recorded, variables = _forward(backend, place, subject, wired)
        passes = _OneSide(backend, subject, Sides(place, place, probe), plain, memory)
        flow, step = None, {}
        if objective:
            recorded, flow = _with_gradients(recorded, passes, objective)
        if runner:
            numbers = {x: number for number, x in enumerate(recorded.variables)}
            step = _step(runner, passes, flow, {key: numbers[x] for key, x in variables.items()})
    config = config_of(model, plain.calls.values(), has_labels)
    used = [call.operation for call in plain.calls.values()]
    optimizer = {}
    if has_labels and model.optimizer is not None:
        optimizer = {"class": type(model.optimizer).__name__, **settings_as_json(model.optimizer)}
        used.append(model.optimizer)
    defaults = defaults_of(config, used)
    return Recording(
        recorded, arrays, training, machine_of(place), config, optimizer, defaults, step
    )


class _OneSide(Passes):
    """The passes of a check whose target is its reference, so that the model runs only once."""

    @functools.cached_property
    def own(self) -> Trace:
        return self.plain

    @property
    def backward_feeds(self) -> Mapping[Slot, Tensor]:
        """The recorded values, so that the recorded gradients belong to them.

        A backward pass computes the values again. If it is compiled, they come out a little
        different, and a ReLU may flip. Only a live reference can settle that by a second run.
        """
        return self.own_plan.feeds


def _forward(
    backend: Backend, place: LocalTarget, subject: Subject, trace: Trace
) -> tuple[RecordedPass, dict[int, RecordedVariable]]:
    """Return the forward pass, and the recorded form of each variable by the live one's `id`."""
    variables: dict[int, RecordedVariable] = {}
    dtypes = place.variable_dtypes()

    def recorded(variable: Any) -> RecordedVariable:
        if (key := id(variable)) not in variables:
            value = subject.weights[key] if key in subject.weights else backend.read(variable)
            dtype = dtypes.get(key, variable.dtype)
            variables[key] = RecordedVariable(
                variable.name, dtype, backend.to_numpy(value), variable.trainable
            )
        return variables[key]

    calls = recorded_calls(trace, lambda layer: [*map(recorded, writable_variables(layer))])
    values = {slot: backend.to_numpy(x) for slot, x in trace.values.items() if is_dense(x)}
    return RecordedPass(place.side, place.arithmetic, calls, values), variables


def _with_gradients(
    recorded: RecordedPass, passes: Passes, objective: Objective
) -> tuple[RecordedPass, Flow | None]:
    try:
        edges, flow = BackwardRunner(Limits()).reference_flow(passes, objective)
    except RerunFailed:  # `verify` says that gradients were not compared.
        return recorded, None
    taken = (slot for row in edges.values() for slot in (*row.given, *row.wanted))
    gradients = {slot: flow.unscaled(slot) if slot in flow.gradients else None for slot in taken}
    start = {
        s: np.asarray(x / x.dtype.type(flow.scale))
        for s, x in flow.start.items()
        if s.role == "out"
    }
    return replace(recorded, start=start, gradients=gradients), flow


def _step(
    runner: StepRunner, passes: Passes, flow: Flow | None, numbers: Mapping[int, int]
) -> dict[str, Array]:
    """Check the rest of the step against itself, and return what the reference gave for it."""
    recorder = StepRecorder(passes.backend, passes.reference, numbers)
    sides = Sides(recorder, passes.target, passes.probe)
    passes = _OneSide(passes.backend, passes.subject, sides, passes.plain, passes.memory)
    runner.check_forward(passes, dict.fromkeys(passes.plain.calls, Outcome(OK)))
    runner.check_updates_and_metrics(passes, flow)
    return recorder.arrays


def _as_arrays(backend: Backend, batch: Any) -> tuple[Any, ...]:
    if not all(is_dense(leaf) for leaf in keras.tree.flatten(batch)):
        raise UsageError("A ragged or sparse batch can't be recorded. Pass dense tensors.")
    return tuple(keras.tree.map_structure(lambda x: x if x is None else backend.to_numpy(x), batch))
