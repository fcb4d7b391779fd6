"""One step of an optimizer, as an operation from old values and gradients to new values."""

import contextlib
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras

from kerasdebug.capture.backend import dtype_of, load_backend, shape_of
from kerasdebug.capture.calls import StepOperation, Tensor
from kerasdebug.capture.step.blueprints import blueprint_of, construct, settings_in, state_of
from kerasdebug.internals import keras as private

# Names a made-up weight, whose gradient has the norm of all those that are updated in other passes.
OTHERS = "(others)"

# A TensorFlow graph holds its variables only weakly.
_used_by_graphs: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class WeightSettings:
    """What an optimizer may read from a weight, besides its value."""

    name: str
    path: str
    constraint: Any = None
    overwrite_with_gradient: bool = False

    def variable(self, initializer: Any, shape: Any, dtype: str) -> Any:
        """Return a new variable with these settings."""
        variable = keras.Variable(initializer, shape, dtype, name=self.name)
        private.set_path(variable, self.path)
        variable.constraint = self.constraint
        variable.overwrite_with_gradient = self.overwrite_with_gradient
        return variable


class Update(StepOperation):
    """Makes a copy of an optimizer and of some weights, and applies gradients to them.

    Args:
        optimizer: The real optimizer, which needn't be built.
        weights: Every weight that it may update, by name.

    Attributes:
        optimizer_id: The real optimizer's `id`.
        weight_ids: Each real weight's `id`, by name.
    """

    def __init__(self, optimizer: Any, weights: Mapping[str, Any]) -> None:
        super().__init__()
        self.optimizer_id, self.weight_ids = id(optimizer), {k: id(x) for k, x in weights.items()}
        self.blueprint = blueprint_of(optimizer, weights)
        self.weight_settings = {OTHERS: WeightSettings("others", "others")} | {
            name: WeightSettings(x.name, x.path, x.constraint, x.overwrite_with_gradient)
            for name, x in weights.items()
        }
        constraints = [getattr(x.constraint, "__dict__", None) for x in weights.values()]
        self.settings = settings_in([self.blueprint, constraints, list(weights)])

    def parts(self) -> list[Any]:
        return [self.blueprint]

    def built_for(
        self, values: Mapping[str, Tensor], holds_values: bool
    ) -> tuple[Any, dict[str, Any]]:
        """Return a new optimizer, and the new weights of these shapes that it is built for."""
        with private.outside_stateless_scope(), load_backend().making_variables():
            weights = {
                name: self.weight_settings[name].variable(
                    value if holds_values else "zeros", shape_of(value), dtype_of(value)
                )
                for name, value in values.items()
            }
            optimizer, _ = construct(self.blueprint, weights)
            optimizer.build(list(weights.values()))
            optimizer.built = True
        return optimizer, weights

    def call(
        self,
        values: Mapping[str, Tensor],
        state: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        lookups: Mapping[str, tuple[Tensor, Tensor]],
        without: str | None = None,
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the new `values` and the new `state`.

        Args:
            values: The weights', by name.
            state: The values of the optimizer's variables, by their keys in `state_of`.
            gradients: Unscaled, and before clipping.
            lookups: For embedding tables, the ids that were looked up and the gradient of each.
            without: "sparse", for every backend to be given dense gradients.
        """
        backend = load_backend()
        optimizer, weights = self.built_for(values, holds_values=False)
        held = {key: each.variable for key, each in state_of(optimizer, weights).items()}
        with contextlib.suppress(TypeError):  # Only a graph can be referred to weakly.
            _used_by_graphs[backend.current_scope()] = optimizer, weights

        def scaled(name: str) -> Any:
            def scale(gradient: Tensor) -> Tensor:
                return keras.ops.cast(optimizer.scale_loss(gradient), weights[name].dtype)

            if name not in lookups or without == "sparse":
                return scale(gradients[name])
            ids, rows = lookups[name]
            return backend.lookup_gradient(scale(gradients[name]), ids, scale(rows))

        with _WritingTo([*weights.values(), *held.values(), *optimizer.variables]):
            for variables, given in ((weights, values), (held, state)):
                for key, value in given.items():
                    variables[key].assign(value)
            backend.apply_update(optimizer, [*map(scaled, weights)], list(weights.values()))
            read = backend.as_tensor
            return {x: read(weights[x]) for x in values}, {key: read(held[key]) for key in state}


class _WritingTo(keras.StatelessScope):
    """Leaves our copies real variables, as TensorFlow's optimizers need. Others are protected."""

    def __init__(self, copies: list[Any]) -> None:
        super().__init__()
        self._copies = set(map(id, copies))
        self._outer = private.current_stateless_scope()

    def add_update(self, update: tuple[Any, Any]) -> None:
        if id(update[0]) in self._copies:
            private.assign_outside_scopes(*update)
        else:
            self._outer.add_update(update)

    def get_current_value(self, variable: Any) -> Tensor | None:
        return None if id(variable) in self._copies else self._outer.get_current_value(variable)
