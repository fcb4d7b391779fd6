"""The target `reloaded`: saves the model, and has a new process load it."""

import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from types import FunctionType
from typing import Any

import keras

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import ROOT, Template
from kerasdebug.capture.intercept import borrow, intercept
from kerasdebug.capture.step.blueprints import state_of
from kerasdebug.capture.step.losses import Regularizer
from kerasdebug.capture.step.update import Update
from kerasdebug.capture.subject import Subject, attributes_restored, is_keras_code
from kerasdebug.diff.records import Side
from kerasdebug.errors import ReloadFailed, UsageError, brief
from kerasdebug.internals.keras import VARIABLE_VALUE, object_registry
from kerasdebug.targets.itself import labelled
from kerasdebug.targets.local import LocalTarget
from kerasdebug.targets.second_model import observe
from kerasdebug.targets.worker.client import WorkerClient
from kerasdebug.targets.worker.loaded_model import rnn_states
from kerasdebug.targets.worker.messages import ReloadJob, SavedUpdate, SideDescription
from kerasdebug.targets.worker.target import WorkerTarget

_NAMED_OBJECTS = 3


class ReloadedTarget(WorkerTarget):
    """Runs what the worker has loaded, in the same way as the reference's `place`."""

    self_check = "reloaded"
    _client: "_ReloadingClient"

    def __init__(self, backend: Backend, subject: Subject, place: LocalTarget) -> None:
        if not isinstance(subject.model, keras.Model):
            raise UsageError(
                f"target='reloaded' saves a model, and {subject.model.name!r} is a layer. Put it "
                "into a keras.Sequential."
            )
        super().__init__(backend, subject, place.setup, place)

    @property
    def side(self) -> Side:
        return self._describe().side

    def explain(self, subject: Subject, row: str, operation: object) -> str | None:
        found: str | None = self._client.ask_about("explain", self._setup, subject, row, operation)
        return found

    def different_float_setting(
        self, subject: Subject, row: str, operation: object
    ) -> tuple[str, object, object] | None:
        found: tuple[str, object, object] | None = self._client.ask_about(
            "different_float_setting", self._setup, subject, row, operation
        )
        return found

    def caveats(self) -> Sequence[str]:
        return self._client.caveats

    def _connect(self, backend: Backend) -> WorkerClient:
        return _ReloadingClient(backend, self._local_target)

    def _describe(self) -> SideDescription:
        place = self._local_target
        place = place if self._setup == place.setup else place.in_float32()
        return SideDescription(labelled(place.side, "reloaded"), place.arithmetic)


class _ReloadingClient(WorkerClient):
    """Has a worker to itself, which loads the model anew for each check.

    The worker also gets the usual copy of the model. That is never run: it brings the user's
    classes along, and shows what each attribute was before saving.

    Attributes:
        caveats: What the last loading needed besides the file, in sentences.
    """

    rebuilds_layers = False

    def __init__(self, backend: Backend, place: LocalTarget) -> None:
        super().__init__(backend, backend.name, False, place.is_on_cpu)
        self.caveats: list[str] = []
        self._place = place

    def _load_subject(self, subject: Subject) -> None:
        if [entry.name for entry in subject.entries] != [ROOT]:
            raise UsageError(
                f"The train_step of {subject.model.name!r} doesn't make exactly one call of the "
                "model, so the loaded one can't take its place. Use kerasdebug.compare without "
                "y=, on the model or on each of its parts."
            )
        with tempfile.TemporaryDirectory(prefix="kerasdebug") as folder:
            path = Path(folder) / "model.keras"
            custom = save_model(subject, path)
            job = self._reload_job(subject, path, custom)
            super()._load_subject(subject)
            is_safe = self._process.ask("reload", self._pack(job))
        needs = [] if is_safe else ["safe_mode=False"]
        if names := [x for x in custom if keras.saving.get_registered_object(x) is None]:
            more = " and others" if len(names) > _NAMED_OBJECTS else ""
            needs.append(f"custom_objects for {', '.join(names[:_NAMED_OBJECTS])}{more}")
        self.caveats = [f"Loading it takes {' and '.join(needs)}."] if needs else []
        if rnn_states(subject.model):
            self.caveats.append("Keras saves no RNN's state, so both sides were given the same.")

    def _reload_job(self, subject: Subject, path: Path, custom: dict[str, Any]) -> ReloadJob:
        backend, model = self._backend, subject.model
        calls, graph = observe(backend, self._place, subject)
        blank = Template(None)
        calls = {name: replace(call, arguments=blank, result=blank) for name, call in calls.items()}
        positions = {id(weight): at for at, weight in enumerate(model.weights)}

        def saved_update(update: Update) -> SavedUpdate:
            at = {key: positions[x] for key, x in update.weight_ids.items() if x in positions}
            held = state_of(model.optimizer, {key: model.weights[x] for key, x in at.items()})
            with _holding_values(subject):
                state = {key: backend.to_numpy(backend.read(x.variable)) for key, x in held.items()}
            return SavedUpdate(update, at, state)

        regularized, updates = [], []
        for each in subject.step_operations or ():
            if isinstance(each, Regularizer):
                weight = next(x for x in model.weights if x.regularizer is each.regularizer)
                regularized.append((each, positions[id(weight)]))
            elif isinstance(each, Update) and each.optimizer_id == id(model.optimizer):
                updates.append(saved_update(each))
        return ReloadJob(str(path), custom, calls, graph, regularized, updates)


def _holding_values(subject: Subject) -> AbstractContextManager[None]:
    """Lend the variables their values, which JAX's `fit` takes out. No scope allows saving."""
    optimizer = getattr(subject.model, "optimizer", None)
    variables = [*subject.variables.values(), *(optimizer.variables if optimizer else ())]
    emptied = (x for x in variables if id(x) in subject.state)
    return borrow([(x, {VARIABLE_VALUE: subject.state[id(x)]}) for x in emptied])


def save_model(subject: Subject, path: Path) -> dict[str, Any]:
    """Save the model, and return the classes and functions in the file that aren't Keras's."""
    custom = {}

    def note(original: Callable[[Any], str], value: Any) -> str:
        name = original(value)
        # Keras 3.10 also asks for the name of each function's type.
        if not is_keras_code(value) and value is not FunctionType:
            custom[name] = value
        return name

    try:
        with (
            attributes_restored(subject.layers),
            _holding_values(subject),
            intercept(object_registry(), "get_registered_name", note),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            subject.model.save(path)
    except OSError as error:
        raise UsageError(f"{path.parent} can't take the model ({brief(error)}).") from error
    except Exception as error:
        raise ReloadFailed(
            f"The model {subject.model.name!r} can't be saved ({brief(error, lines=4)}). Give "
            "each custom layer a get_config that returns the arguments of its __init__."
        ) from error
    return custom
