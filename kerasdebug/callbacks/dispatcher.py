"""Counts the batches of one `fit`, and opens `train_function` at the steps that are due."""

import functools
import inspect
import itertools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import keras

from kerasdebug.capture.backend import Function, Glimpse, load_backend
from kerasdebug.capture.calls import Tensor
from kerasdebug.errors import UsageError


@dataclass(frozen=True)
class UpcomingStep:
    """A batch that is about to be trained on.

    Attributes:
        trained: The batches that this `fit` has trained on so far.
        origin: The batches that the model had trained on before this `fit`.
        batch: All of this worker's batch, in the form that `train_step` takes.
        shares: Each replica's part of it, which may be empty. Without replicas, the batch itself.
        state: The variables' values, by `id`, where the variables don't hold them.
        waited: The seconds for which training waited for it, and for the rest of its group.
    """

    trained: int
    origin: int
    batch: Any
    shares: Sequence[Any]
    state: Mapping[int, Tensor]
    waited: float


@dataclass(slots=True)
class FinishedStep:
    """A call of `train_function` that has just ended, before any other callback hears of it.

    Attributes:
        trained: The batches that this `fit` had trained on before it.
        glimpse: What it took.
        batches: Its batches, if it was opened.
        result: What it gave.
        loss: The loss in its logs, which is a running mean, or their sum if there is no total.
        waited: The seconds for which training waited for its batches, if that was seen.
        seconds: The seconds that it ran for, after that wait.
        begins_epoch: Whether it is an epoch's first.
    """

    trained: int
    glimpse: Glimpse
    batches: Sequence[Any]
    result: Any
    loss: float
    waited: float | None
    seconds: float
    begins_epoch: bool


class StepObserver(Protocol):
    def is_due(self, trained: int, is_held: bool) -> bool:
        """Never in a step that a `ReservedSteps` holds, though other workers may have to be told so."""

    def before_step(self, moment: UpcomingStep) -> None: ...

    def after_step(self) -> None: ...

    def after_fit(self, trained: int) -> None: ...


class ReservedSteps(Protocol):
    """Steps that run with none of our work between them. What falls due waits for their end."""

    def takes(self, trained: int, origin: int, size: int) -> bool:
        """Whether the call that is about to train on up to `size` batches is one of them."""

    def run(self, call: Function, *arguments: Any) -> Any:
        """Make the call that it has taken."""

    def follow(self, outcome: FinishedStep) -> None:
        """Hears of a step before any follower does."""


@dataclass
class _Progress:
    origin: int
    trained: int = 0
    updates_at_end: int | None = None


# The optimizer's count falls behind under loss scaling, and a GAN's never moves.
_progress: "weakref.WeakKeyDictionary[Any, _Progress]" = weakref.WeakKeyDictionary()


class StepDispatcher(keras.callbacks.Callback):
    """Serves all our callbacks in one `fit`.

    It joins the end of Keras's list of callbacks. So no other callback runs, or raises, between
    its wrapping `train_function` and the call that unwraps it.
    """

    async_safe = True

    def __init__(self, model: Any, siblings: list[Any]) -> None:
        super().__init__()
        self.is_mid_epoch = False
        self._trainer = model
        self._siblings = siblings
        self._backend = load_backend()
        self._observers: list[StepObserver] = []
        self._stepped: list[StepObserver] = []
        self._followers: list[Callable[[FinishedStep], None]] = []
        self._windows: list[ReservedSteps] = []
        self._progress: _Progress | None = None
        self._before_epoch = 0
        self._groups = itertools.count()
        self._missing = 0
        self._has_begun = False

    @staticmethod
    def join(model: Any, observer: StepObserver, params: Mapping[str, Any]) -> "StepDispatcher":
        """Add an observer to the running `fit`. Call it from `on_train_begin`."""
        siblings = _running_callbacks()
        # One that has begun is left over from a fit that raised, in a list that is used again.
        tap = next(
            (x for x in siblings if isinstance(x, StepDispatcher) and not x._has_begun), None
        )
        if tap is None:
            siblings[:] = [x for x in siblings if not isinstance(x, StepDispatcher)]
            tap = StepDispatcher(model, siblings)
            tap.set_params(params)
            siblings.append(tap)
        if observer not in tap._observers:
            tap._observers.append(observer)
        return tap

    def follow(self, follower: Callable[[FinishedStep], None]) -> None:
        """Tell it of every step, even if a callback such as `TerminateOnNaN` then raises."""
        if follower not in self._followers:
            self._followers.append(follower)

    def reserve(self, window: ReservedSteps) -> None:
        self._windows.append(window)
        self._followers.insert(0, window.follow)

    def on_train_begin(self, logs: Any = None) -> None:
        self._has_begun = True
        self._group_size = int(self._trainer.steps_per_execution)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._groups, self._missing = itertools.count(), 0
        if self._progress is None:  # Only now, so that any callback has restored its checkpoint.
            self._progress = _progress[self._trainer] = self._starting_point()
        self._idle_since = time.perf_counter()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._follow_up()
        self.is_mid_epoch = batch > 0
        trained = self._before_epoch + batch - self._missing
        origin = self._progress.origin if self._progress else 0
        window = next(
            (x for x in self._windows if x.takes(trained, origin, self._group_size)), None
        )
        due = [x for x in self._observers if x.is_due(trained, window is not None)]
        if due or (self._group_size > 1 and self._may_be_short(batch)):
            self._wrap(functools.partial(self._open, due), trained, window)
        elif self._followers:
            self._wrap(self._glimpse, trained, window)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Counted here, because data of unknown length begins one batch that never comes.
        next(self._groups)
        self._idle_since = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._follow_up()
        self.is_mid_epoch = False
        self._before_epoch += next(self._groups) * self._group_size - self._missing

    def on_train_end(self, logs: Any = None) -> None:
        self._siblings.remove(self)
        if self._progress is not None:
            self._progress.trained = self._before_epoch
            self._progress.updates_at_end = _updates(self._trainer)
        for observer in self._observers:
            observer.after_fit(self._before_epoch)

    def _follow_up(self) -> None:
        """Not inside `train_function`, where an exception would lose the state that it returns."""
        stepped, self._stepped = self._stepped, []
        for observer in stepped:
            observer.after_step()

    def _may_be_short(self, batch: int) -> bool:
        steps = self.params.get("steps")
        return steps is None or bool(batch + self._group_size > steps)

    def _starting_point(self) -> _Progress:
        updates, last = _updates(self._trainer), _progress.get(self._trainer)
        if last is not None and last.updates_at_end == updates:
            return _Progress(last.origin + last.trained)
        return _Progress(updates)

    def _wrap(self, run: Callable[..., Any], trained: int, window: ReservedSteps | None) -> None:
        attributes = vars(self._trainer)
        original = attributes["train_function"]
        idle = time.perf_counter() - self._idle_since

        def tapped(*arguments: Any) -> Any:
            attributes["train_function"] = original
            if window is None:
                return run(original, arguments, trained, idle)
            return window.run(run, original, arguments, trained, idle)

        attributes["train_function"] = tapped

    def _glimpse(self, original: Function, arguments: Any, trained: int, idle: float) -> Any:
        began = time.perf_counter()
        result, glimpse = self._backend.glimpse_step(original, arguments)
        waited = glimpse.waited
        if waited is not None:
            began += waited
        elif glimpse.items:
            waited = idle
        self._tell(trained, glimpse, (), result, waited, began)
        return result

    def _open(
        self, due: list[StepObserver], original: Function, arguments: Any, trained: int, idle: float
    ) -> Any:
        try:
            pending = self._backend.open_step(self._trainer, arguments)
        except StopIteration:
            # Older Keras runs a part of the step, seeds included, before it finds no data.
            return original(*arguments)
        self._missing += self._group_size - len(pending.batches)
        assert self._progress is not None
        batch, waited = pending.batches[0], idle if pending.waited is None else pending.waited
        shares = pending.shares or [batch]
        moment = UpcomingStep(trained, self._progress.origin, batch, shares, pending.state, waited)
        try:
            for observer in due:
                observer.before_step(moment)
        except BaseException:
            self._backend.abandon_step(self._trainer, pending)
            raise
        began = time.perf_counter()
        # The glimpse tells whether the next step's batches would be seen without opening it.
        result, glimpse = self._backend.glimpse_step(original, pending.arguments)
        self._stepped = due
        if self._followers:
            self._tell(trained, glimpse, pending.batches, result, waited, began)
        return result

    def _tell(
        self,
        trained: int,
        glimpse: Glimpse,
        batches: Sequence[Any],
        result: Any,
        waited: float | None,
        began: float,
    ) -> None:
        loss = _loss_in(self._backend.logs_in(result))  # This waits for the step to end.
        seconds, is_first = time.perf_counter() - began, not self.is_mid_epoch
        outcome = FinishedStep(trained, glimpse, batches, result, loss, waited, seconds, is_first)
        for follower in self._followers:
            follower(outcome)


def _loss_in(logs: Any) -> float:
    try:
        names = ["loss"] if "loss" in logs else [x for x in logs if "loss" in x.lower()]
        values = (logs[name] for name in names)
        return sum(float(x.detach() if hasattr(x, "detach") else x) for x in values)
    except (TypeError, ValueError, AttributeError, RuntimeError):  # Logs may hold anything.
        return 0.0


def _running_callbacks() -> list[Any]:
    """The list of the `CallbackList` that is calling us. Keras doesn't hand it over."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "on_train_begin":
            caller = frame.f_locals.get("self")
            if isinstance(caller, keras.callbacks.CallbackList):
                callbacks: list[Any] = caller.callbacks
                return callbacks
        frame = frame.f_back
    raise UsageError("This callback works in model.fit. In a loop of your own, use compare.")


def _updates(model: Any) -> int:
    """How many gradients the optimizer has been given. Its `iterations` counts fewer."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    counters = [v for v in getattr(optimizer, "variables", ()) if v.name == "iteration"]
    return int(keras.ops.convert_to_numpy(load_backend().read(counters[0]))) if counters else 0
