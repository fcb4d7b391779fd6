"""Catches the gradients that a dry step hands to its optimizers, and leaves the weights alone."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import Tensor
from kerasdebug.capture.intercept import intercept
from kerasdebug.internals.keras import assign_outside_scopes, optimized_variables


class Journal:
    """Puts real variables back as they were. It remembers which ones, for a compiled step."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._variables: dict[int, Any] = {}
        self._values: dict[int, Tensor] = {}

    def keep(self, variables: Iterable[Any]) -> None:
        for variable in variables:
            if id(variable) not in self._values:
                self._variables[id(variable)] = variable
                self._values[id(variable)] = self._backend.read(variable)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        try:
            self.keep(list(self._variables.values()))
            yield
        finally:
            self._restore()

    def current(self) -> dict[int, Tensor]:
        """The values that are about to be undone, by `id`."""
        return {key: self._backend.read(self._variables[key]) for key in self._values}

    def _restore(self) -> None:
        try:
            for key in list(self._values):
                self._variables[key].assign(self._values[key])
                del self._values[key]
        except KeyboardInterrupt:  # It must not leave half of the weights changed.
            self._restore()
            raise


class Updates:
    """The optimizer calls of one dry step.

    An update is put off until a layer is called again, as a GAN's second half does. Only then is
    it really made, and noted in the journal. So a step with one optimizer writes nothing.

    Attributes:
        gradients: By the variable's `id`: unscaled, and before clipping.
        optimized: For each optimizer, the variables that it was given.
        rates: Each optimizer's learning rate, in the order of their use.
        scales: The loss scale of each that skips a step when gradients overflow.
    """

    def __init__(self, backend: Backend, journal: Journal | None, scope: Any) -> None:
        self.gradients: dict[Any, Tensor] = {}
        self.optimized: dict[Any, dict[int, Any]] = {}
        self.rates: dict[Any, Tensor] = {}
        self.scales: dict[Any, Tensor] = {}
        self._backend = backend
        self._journal = journal
        self._scope = scope
        self._put_off: list[tuple[Any, list[Any], list[Any]]] = []
        self._is_inside = False
        self._trace = backend.current_scope()

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if self._backend.is_stateful:
                undo.enter_context(intercept(keras.StatelessScope, "add_update", self._on_assign))
            for name in ("apply", "stateless_apply"):
                for kind in _optimizer_classes(keras.optimizers.Optimizer):
                    if kind is keras.optimizers.Optimizer or name in vars(kind):
                        undo.enter_context(intercept(kind, name, getattr(self, f"_on_{name}")))
            yield

    def catch_up(self) -> None:
        """Make the updates that were put off."""
        updates, self._put_off = self._put_off, []
        if not updates or self._journal is None:
            return
        self._scope.__exit__()
        try:
            for optimizer, gradients, variables in updates:
                if not optimizer.built:
                    with self._backend.untraced(), keras.name_scope(optimizer.name):
                        optimizer.build(variables)
                    optimizer.built = True
                self._journal.keep([*variables, *optimizer.variables])
                with self._backend.updating():
                    self._inside(optimizer.apply, gradients, variables)
        finally:
            self._scope.__enter__()

    def _on_assign(self, original: Callable[..., Any], scope: Any, update: tuple[Any, Any]) -> None:
        """A weight that `call` assigns, as spectral normalization does, must stay a variable."""
        variable, value = update
        if scope is not self._scope or not variable.trainable or self._journal is None:
            original(scope, update)
        else:
            self._journal.keep([variable])
            assign_outside_scopes(variable, value)

    def _on_apply(
        self,
        original: Callable[..., Any],
        optimizer: Any,
        grads: Any,
        trainable_variables: Any = None,
    ) -> Any:
        if self._is_inside:
            return original(optimizer, grads, trainable_variables)
        if self._backend.is_stateful and self._backend.current_scope() != self._trace:
            return None
        variables = list(trainable_variables or optimized_variables(optimizer))
        self._note(optimizer, grads, variables)
        if not self._backend.is_stateful:
            return self._inside(original, optimizer, grads, trainable_variables)
        copies = [None if grad is None else self._backend.snapshot(grad) for grad in grads]
        self._put_off.append((optimizer, copies, variables))
        return None

    def _on_stateless_apply(
        self,
        original: Callable[..., Any],
        optimizer: Any,
        optimizer_variables: Any,
        grads: Any,
        trainable_variables: Any,
    ) -> Any:
        if not self._is_inside:
            with keras.StatelessScope(zip(optimizer.variables, optimizer_variables, strict=True)):
                self._note(optimizer, grads, optimized_variables(optimizer))
        return self._inside(original, optimizer, optimizer_variables, grads, trainable_variables)

    def _note(self, optimizer: Any, gradients: Any, variables: list[Any]) -> None:
        if self._backend.current_scope() != self._trace:  # Its tensors can't leave the branch.
            return
        scale = optimizer.scale_loss(1.0)
        if optimizer not in self.optimized:
            if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                self.scales[len(self.rates)] = keras.ops.convert_to_tensor(scale)
            self.optimized[optimizer] = {}
            rate = keras.ops.convert_to_tensor(optimizer.learning_rate) * 1
            self.rates[len(self.rates)] = rate
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is not None and id(variable) not in self.gradients:
                self.optimized[optimizer][id(variable)] = variable
                dense = self._backend.dense(gradient)
                is_scaled = not isinstance(scale, float) or scale != 1
                self.gradients[id(variable)] = (
                    keras.ops.divide(dense, scale) if is_scaled else dense
                )

    def _inside(self, function: Callable[..., Any], *args: Any) -> Any:
        """An optimizer may call another, as loss scaling does, and only the outer one counts."""
        outer, self._is_inside = self._is_inside, True
        try:
            return function(*args)
        finally:
            self._is_inside = outer


def _optimizer_classes(kind: type) -> list[type]:
    """Subclasses come first, so that none inherits a parent's interception as its original."""
    children: list[type] = kind.__subclasses__()
    below = (each for child in children for each in _optimizer_classes(child))
    return list(dict.fromkeys([*below, kind]))
