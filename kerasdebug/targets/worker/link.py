"""This process's side of a worker: what the worker has been sent, and what it must be sent next."""

import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import keras

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import Call, Plan, Template, Tensor
from kerasdebug.capture.subject import Subject
from kerasdebug.targets.local import Setup
from kerasdebug.targets.worker.messages import Description, Job, Parcel, Settings, Token, Way
from kerasdebug.targets.worker.packing import pack
from kerasdebug.targets.worker.process import Process
from kerasdebug.targets.worker.remaking import reproduced
from kerasdebug.targets.worker.shelf import Shelf


class Link:
    """One backend's worker, shared by the sides that are open on it. A lost one is started again.

    Attributes:
        objects: The layers, operations and variables of which the worker has copies.
    """

    _open: ClassVar["weakref.WeakValueDictionary[Any, Link]"] = weakref.WeakValueDictionary()
    _guide: Mapping[str, Call] | None
    _subject: Callable[[], Subject | None]

    def __init__(self, backend: Backend, engine: str, needs_float64: bool) -> None:
        self.objects: list[Any] = []
        self._backend = backend
        self._engine = engine
        self._needs_float64 = needs_float64
        self._users: weakref.WeakSet[Any] = weakref.WeakSet()
        self._start()

    @classmethod
    def join(cls, user: Any, backend: Backend, engine: str, needs_float64: bool = False) -> "Link":
        # Linux ends a worker with the thread that started it.
        key = engine, needs_float64, threading.current_thread()
        link = cls._open[key] = cls._open.get(key) or cls(backend, engine, needs_float64)
        link._revive()
        link._users.add(user)
        return link

    def leave(self, user: Any) -> None:
        self._users.discard(user)
        if not self._users:
            self._process.stop()

    @property
    def is_lost(self) -> bool:
        return self._process.is_stopped

    def describe(self, model: Any, setup: Setup) -> Description:
        self._revive()
        if id(model) not in self._known:
            self._load([model])
        description: Description = self._process.ask("describe", self._pack(self._way(setup)))
        return description

    def ask(self, method: str, setup: Setup, subject: Subject, plan: Plan) -> Any:
        """Call a method of the `Server` that takes a pass."""
        self._revive()
        is_new = not subject.is_narrowed and self._subject() is not subject
        if is_new or id(subject.model) not in self._known:
            # Every check, since a callback may have changed an attribute or a global.
            self._load([subject.model, *(entry.operation for entry in subject.entries)])
            self._shelf.begin_check()
            self._subject = weakref.ref(subject)
        job = self._pack(self._job(setup, subject, plan))
        parcel = Parcel(job, *self._shelf.changes())
        self._guide = plan.guide or self._guide
        return self._process.ask(method, parcel)

    def _start(self) -> None:
        self._process = Process(self._engine)
        self._shelf = Shelf(self._backend)
        self._loaded: tuple[Settings, bytes] | None = None
        self._known: dict[int, int] = {}
        self._guide, self._subject = None, lambda: None

    def _revive(self) -> None:
        if self.is_lost:
            self._start()

    def _load(self, roots: list[Any]) -> None:
        packed = pack(self._backend, list({id(root): root for root in roots}.values()), {})
        settings = Settings.here()
        if self._needs_float64:
            settings = replace(settings, x64_mode="explicit_x64")
        self._known, self._guide, self._subject = {}, None, lambda: None
        if self._loaded != (settings, packed.data):
            self._loaded = None
            doubts = self._process.ask("load", settings, packed.data).items()
            certain = {at: reproduced(self._backend, packed.objects[at], x) for at, x in doubts}
            self._process.ask("adopt", certain)
            self._loaded = settings, packed.data
        self.objects = packed.objects
        self._known = {id(each): position for position, each in enumerate(self.objects)}

    def _pack(self, value: Any) -> bytes:
        return pack(self._backend, value, self._known).data

    def _copied(self, ids: frozenset[int]) -> list[Any]:
        return [each for each in self.objects if id(each) in ids]

    def _way(self, setup: Setup) -> Way:
        return Way(setup.device, setup.execution, setup.precision, tuple(self._copied(setup.kept)))

    def _job(self, setup: Setup, subject: Subject, plan: Plan) -> Job:
        def tokens(tensors: Mapping[Any, Tensor]) -> dict[Any, Token]:
            return {key: self._shelf.token(tensor) for key, tensor in tensors.items()}

        weights = []
        for variable in (each for each in self.objects if isinstance(each, keras.Variable)):
            value = subject.weights.get(id(variable))
            # One that no layer owns, such as a schedule's that a Lambda reads.
            if value is None and variable._value is not None:
                value = self._backend.read(variable)
            if value is not None:
                weights.append((variable, self._shelf.token(value, not subject.is_narrowed)))
        guide = None
        if plan.guide is not self._guide:
            guide = {
                name: replace(call, operation=None, arguments=Template(None))
                for name, call in plan.guide.items()
            }
        pull = plan.pull and replace(plan.pull, seeds=tokens(plan.pull.seeds))
        inputs = tokens(subject.inputs)
        return Job(
            self._way(setup),
            replace(subject, inputs=inputs, weights={}, variables={}, members=frozenset()),
            weights,
            self._copied(subject.members),
            replace(plan, feeds=tokens(plan.feeds), guide={}, pull=pull),
            guide,
        )
