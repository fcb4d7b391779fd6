"""What our hooks share: which runs train, step numbers, and the guard that lets training go on."""

import os
import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import tensorflow as tf

from kerasdebug.callbacks.guard import FailureGuard
from kerasdebug.callbacks.schedule import MAX_FAILURES, Schedule
from kerasdebug.errors import KerasDebugWarning, UsageError
from kerasdebug.events.folders import prepare_log_dir
from kerasdebug.events.remote.spool import finish_uploads
from kerasdebug.internals.tensorflow import is_worker_session
from kerasdebug.sessions.graphs import Tensor
from kerasdebug.sessions.runs import Capture, Run, Values, copied, names_in

train = tf.compat.v1.train
Plan = TypeVar("Plan")

_ADVANCE_IT = "optimizer.minimize(loss, global_step=tf.compat.v1.train.get_or_create_global_step())"
# A step may take several training runs, as a GAN's does, but not this many.
_STUCK_AFTER = 100


@dataclass(frozen=True)
class _Due:
    step: int
    began: float
    variables: Values


class WatchingHook(FailureGuard, train.SessionRunHook, Generic[Plan]):  # type: ignore[name-defined]
    """The base of our hooks. It makes one plan for each set of fetches and feeds that trains."""

    def __init__(
        self, log_dir: str | os.PathLike[str], schedule: Schedule, tensors: Iterable[Tensor]
    ) -> None:
        if not isinstance(log_dir, str | os.PathLike):
            raise UsageError(f"log_dir={log_dir!r} must be a string or a Path.")
        self.log_dir = log_dir
        self._schedule = schedule
        self._given = list(tensors)

    def begin(self) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self._global_step = train.get_global_step(self._graph)
        if self._global_step is None:
            raise UsageError(
                f"{type(self).__name__} needs a global step, and the graph has none. Add one that "
                f"training advances: {_ADVANCE_IT}."
            )
        for tensor in self._given:
            if tensor.graph is not self._graph:
                raise UsageError(f"{tensor.name} belongs to another graph than the session's.")
        self._is_chief = not is_worker_session()
        self._plans: dict[tuple[tuple[str, ...], ...], Plan | None] = {}
        self._current: Plan | None = None
        self._due: _Due | None = None
        self._warned = set()
        self._has_looked = False
        self._failures = self._runs_in_step = 0
        if self._is_chief:
            self._folder = prepare_log_dir(self.log_dir)
            self._begin()

    def after_create_session(self, session: Any, coord: Any) -> None:
        """Runs again when a session recovers, perhaps at an earlier step."""
        self._schedule.reset()
        self._seen_step = 0
        self._overhead = 0.0

    def before_run(self, run_context: Any) -> Any:
        self._current = self._due = None
        if not self._is_chief or self._failures >= MAX_FAILURES:
            return None
        began, session = time.monotonic(), run_context.session
        with self._guard("before", "A training run could not be watched"):
            plan = self._plan_for(run_context.original_args, session)
            if plan is None:
                return None
            fetches = {"step": self._global_step}
            # The step that the last run gave raced with its update, and may be one behind.
            if self._schedule.is_due(self._seen_step + 1, began):
                step = int(session.run(self._global_step))
                if self._schedule.is_due(step, began):
                    self._before_look(plan, session, step)
                    self._due = _Due(step, began, self._capture(plan).read_before_step(session))
            fetches["values"] = self._capture(plan).fetches if self._due else self._always(plan)
            self._current = plan
            self._overhead += 0 if self._due else time.monotonic() - began
            return train.SessionRunArgs(fetches)
        return None

    def after_run(self, run_context: Any, run_values: Any) -> None:
        plan, due = self._current, self._due
        if plan is None:
            return
        self._follow(int(run_values.results["step"]))
        if due is None:
            self._take(run_values.results["values"])
            return
        self._failures += 1
        with self._guard("look", f"{type(self).__name__} failed at step {due.step}"):
            self._look(plan, due.variables | copied(run_values.results["values"]), due.step)
            self._failures = 0
        self._after_look(plan, run_context.session, due.step)
        self._has_looked, self._due = True, None
        # The step itself is charged too, since fetching from it slows it down.
        now = time.monotonic()
        self._schedule.mark_done(due.step, now, now - due.began + self._overhead)
        self._overhead = 0.0

    def end(self, session: Any) -> None:
        if self._has_looked:
            self._finish(session)
            finish_uploads(self._folder)
        elif self._is_chief and not self._warned and self._plans and not any(self._plans.values()):
            name = type(self).__name__
            self._warn_once("idle", f"{name} wrote nothing: no run updated a trainable variable.")
        self._plans, self._current = {}, None

    def _begin(self) -> None:
        """Reset the state of one session. Only here may operations be added to the graph."""
        raise NotImplementedError

    def _plan(self, run: Run, session: Any) -> Plan:
        raise NotImplementedError

    def _capture(self, plan: Plan) -> Capture:
        raise NotImplementedError

    def _always(self, plan: Plan) -> dict[str, Tensor]:
        """What to fetch from the steps that are not due. `_take` gets the values."""
        return {}

    def _take(self, values: Values) -> None:
        pass

    def _before_look(self, plan: Plan, session: Any, step: int) -> None:
        pass

    def _look(self, plan: Plan, sources: Values, step: int) -> None:
        raise NotImplementedError

    def _after_look(self, plan: Plan, session: Any, step: int) -> None:
        pass

    def _finish(self, session: Any) -> None:
        raise NotImplementedError

    def _plan_for(self, arguments: Any, session: Any) -> Plan | None:
        try:
            key = names_in(arguments.fetches), names_in(list(arguments.feed_dict or ()))
            if key in self._plans:
                return self._plans[key]
            run = Run(self._graph, *key)
        except (AttributeError, KeyError, TypeError, ValueError):
            return None  # The session rejects these fetches itself, and says it better.
        self._plans[key] = None
        if run.trains:
            self._plans[key] = self._plan(run, session)
        return self._plans[key]

    def _follow(self, step: int) -> None:
        self._runs_in_step = self._runs_in_step + 1 if step == self._seen_step else 0
        self._seen_step = step
        if self._runs_in_step == _STUCK_AFTER:
            message = f"The global step stays at {step}, so no later step is due. Advance it"
            self._warn_once("stuck", f"{message}: {_ADVANCE_IT}.")

    def _warn(self, message: str) -> None:
        warnings.warn(message, KerasDebugWarning, stacklevel=3)

    def _may_raise(self, error: UsageError) -> bool:
        return not self._has_looked
