"""`verify`: compares a model on this machine with a recording."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from kerasdebug.capture.backend import Backend, load_backend
from kerasdebug.capture.entries import as_tensors, build_for_input, has_custom_step, unfit_inputs
from kerasdebug.capture.generators import own_generators_restored
from kerasdebug.capture.objective import Objective, objective_of_batch
from kerasdebug.capture.subject import Subject
from kerasdebug.checker.batches import subject_of
from kerasdebug.checker.checker import Checker
from kerasdebug.checker.options import LayerChoice, Options
from kerasdebug.checker.sides import SideSpec
from kerasdebug.checker.step.runner import Step
from kerasdebug.diff.report import Report
from kerasdebug.errors import UsageError
from kerasdebug.other_libraries import require_keras_model
from kerasdebug.paths import local_path
from kerasdebug.recording.configs import rebuilt
from kerasdebug.recording.contents import Recording
from kerasdebug.recording.differences import unlike_models
from kerasdebug.recording.file import read_recording
from kerasdebug.recording.lending import recorded_statistics, with_recorded_values
from kerasdebug.recording.machine import machine_of, unlike_machines
from kerasdebug.recording.places import parse_words, setup_of
from kerasdebug.recording.reference import RecordedReference
from kerasdebug.targets.local import PLAIN, LocalTarget
from kerasdebug.targets.recorded.counterparts import Counterparts
from kerasdebug.targets.worker.draws import with_portable_draws

_PASS_THE_MODEL = "Build the model in Python, and call kerasdebug.verify(path, model)."


def verify(
    path: str | os.PathLike[str],
    model: Any = None,
    *,
    target: str | None = None,
    layers: LayerChoice = None,
    tolerance: float = 1.0,
    max_memory: int | None = None,
) -> Report:
    """Run a recorded batch here, and judge each layer against the recording.

    Example:
        print(kerasdebug.verify("laptop.kdrec"))
        kerasdebug.verify("golden.kdrec", build_model()).assert_ok()  # in a test

    Args:
        path: A file that `record` wrote. Reading it runs no code.
        model: A model with the recorded one's structure. It is run with the recorded weights and
            optimizer state, and is left as it was. By default it is rebuilt from the file, which
            works for Keras's own layers and for registered ones.
        target: Words such as "gpu+mixed_float16". Parts left out are as `fit` runs the model here.
        layers: Globs over layer paths, or a predicate of the layer. The default is every layer.
        tolerance: Multiplies every limit.
        max_memory: The bytes of tensors that the check holds in memory, as in `compare`.

    Returns:
        A `Report` whose reference is the recording. Its `differences` say how the two machines
        and the two models' settings differ.

    Raises:
        UsageError: An argument is wrong, or the file is damaged or belongs to another model.
    """
    location = local_path(path, "path")
    options = Options.parse(layers, (), tolerance, None, max_memory)
    parse_words(target, "target")
    if model is not None:
        require_keras_model(model, "verify")
    recording = read_recording(location)
    is_rebuilt = model is None
    model = _rebuilt_model(recording, location) if is_rebuilt else model
    backend = with_portable_draws(load_backend())
    setup = setup_of(backend, model, target, "target")
    try:
        subject, counterparts = _paired(backend, model, recording)
    except UsageError as error:
        lead = f"{location} is a recording of another model than {model.name!r}."
        if is_rebuilt:
            lead = f"The model in {location} is not the same when it is rebuilt. {_PASS_THE_MODEL}"
        raise UsageError(f"{lead} {error}") from error.__cause__
    if is_rebuilt:  # A config says which layers are frozen, but not which single weights are.
        for key, recorded in counterparts.variables.items():
            subject.variables[key].trainable = recorded.trainable

    probe = LocalTarget(backend, model, PLAIN)
    reference = RecordedReference(backend, recording, counterparts, probe, location.name)
    places = SideSpec(PLAIN, recorded=reference), SideSpec(setup)
    checker = Checker(backend, places, options)
    with recorded_statistics(backend, subject), checker.used_once():
        objective = _objective(backend, subject, recording, reference)
        report = checker.check(subject, objective, recording.training, _step(model, recording))
        machines = [*unlike_machines(recording.machine, machine_of(checker.target))]
    return replace(report, differences=[*machines, *unlike_models(recording, reference, model)])


def _rebuilt_model(recording: Recording, location: Path) -> Any:
    try:
        if recording.config is None:
            raise UsageError("it has no config")
        return rebuilt(recording.config, recording.defaults, recording.is_keras_2)
    except UsageError as error:
        raise UsageError(
            f"The model in {location} can't be rebuilt: {error}. {_PASS_THE_MODEL} For a "
            "registered class it is enough to import its module, in a command with --import."
        ) from error


def _paired(backend: Backend, model: Any, recording: Recording) -> tuple[Subject, Counterparts]:
    """Return the live model on the recorded batch and weights, and how its rows pair up."""
    x, is_step = recording.batch[0], recording.has_labels and hasattr(model, "train_step")
    build_for_input(backend, model, x)
    batch = tuple(as_tensors(model, part) for part in recording.batch) if is_step else x
    subject = subject_of(backend, model, batch, is_step, recording.training)
    probe = LocalTarget(backend, model, PLAIN)
    try:
        with own_generators_restored(subject.layers):
            counterparts = Counterparts(backend, probe, subject, recording.recorded)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(unfit_inputs(subject, error)) from error
    subject = with_recorded_values(backend, subject, counterparts)
    return replace(subject, draw_names=counterparts.rows), counterparts


def _objective(
    backend: Backend, subject: Subject, recording: Recording, reference: RecordedReference
) -> Objective | None:
    """The backward pass starts from the recorded gradient, whatever the loss gives here."""
    if not reference.start:
        return None
    objective = Objective(reaches_inputs=False)
    if getattr(subject.model, "compiled", False):
        objective = objective_of_batch(backend, subject.model, recording.batch, {})
    return replace(objective, loss_gradient=lambda trace: dict(reference.start))


def _step(model: Any, recording: Recording) -> Step | str:
    """Return the training step to check, or why there is none."""
    if not recording.has_labels:
        return "the recording has no labels"
    if not getattr(model, "compiled", False):
        return "the model is not compiled"
    if has_custom_step(model):
        return "those of a custom train_step are not recorded"
    return Step(recording.batch)
