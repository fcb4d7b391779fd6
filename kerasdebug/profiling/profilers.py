"""Each backend's profiler, behind one protocol."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from kerasdebug.profiling.trace import STEP_MARK


class Profiler(Protocol):
    numbers_scopes: bool

    def start(self, folder: str) -> None:
        """Raises if a trace is being recorded already, and leaves that one alone."""

    def stop(self) -> None: ...

    def mark(self, step: int) -> AbstractContextManager[Any]: ...

    def is_end_of_data(self, error: BaseException) -> bool:
        """Whether `fit` takes this error for the end of an epoch."""


class TensorFlowProfiler:
    numbers_scopes = True

    def __init__(self) -> None:
        import tensorflow as tf

        self._profiler = tf.profiler.experimental
        self._ends = StopIteration, tf.errors.OutOfRangeError

    def start(self, folder: str) -> None:
        self._profiler.start(folder)

    def stop(self) -> None:
        self._profiler.stop()

    def mark(self, step: int) -> AbstractContextManager[Any]:
        # `_r` makes it a step for the Profile tab.
        mark: AbstractContextManager[Any] = self._profiler.Trace(STEP_MARK, step_num=step, _r=1)
        return mark

    def is_end_of_data(self, error: BaseException) -> bool:
        return isinstance(error, self._ends)


class JaxProfiler:
    numbers_scopes = False

    def __init__(self) -> None:
        import jax

        self._profiler = jax.profiler

    def start(self, folder: str) -> None:
        if not hasattr(self._profiler, "ProfileOptions"):
            self._profiler.start_trace(folder)
            return
        options = self._profiler.ProfileOptions()
        options.python_tracer_level = 0  # It would slow down the steps that it measures.
        self._profiler.start_trace(folder, profiler_options=options)

    def stop(self) -> None:
        self._profiler.stop_trace()

    def mark(self, step: int) -> AbstractContextManager[Any]:
        annotate = self._profiler.StepTraceAnnotation
        mark: AbstractContextManager[Any] = annotate(STEP_MARK, step_num=step)
        return mark

    def is_end_of_data(self, error: BaseException) -> bool:
        return isinstance(error, StopIteration)


PROFILERS: dict[str, type[Profiler]] = {"tensorflow": TensorFlowProfiler, "jax": JaxProfiler}
