"""Describes an optimizer or a metric, so that any backend can make a fresh copy of it.

A check works on such copies, and so leaves the real objects' state alone. They are copied by their
attributes, since a subclass or a schedule needn't have a config.
"""

import copy
import numbers
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from kerasdebug.arrays import Array
from kerasdebug.internals import keras as private

_COPIED = (
    keras.optimizers.Optimizer,
    keras.optimizers.schedules.LearningRateSchedule,
    keras.metrics.Metric,
    *filter(None, [getattr(keras.optimizers, "OptimizerMap", None)]),
)
_LEFT_OUT = private.LAYER_BOOKKEEPING | private.OPTIMIZER_BOOKKEEPING
_CONTAINERS = (OrderedDict, dict, list, tuple)


@dataclass(frozen=True, eq=False)
class VariableBlueprint:
    """A variable without its value."""

    shape: tuple[int, ...]
    dtype: str
    name: str


@dataclass(frozen=True, eq=False)
class TensorBlueprint:
    """A backend's own tensor or variable, which is copied as a constant."""

    values: Array


@dataclass(frozen=True, eq=False)
class Blueprint:
    """An object's class and attributes.

    Attributes:
        kind: Its class.
        attributes: Their blueprints, by name.
        undecayed: For an optimizer, the names of the weights that it was told not to decay.
    """

    kind: type
    attributes: dict[str, Any] = field(default_factory=dict)
    undecayed: Sequence[str] = ()


def blueprint_of(root: Any, weights: Mapping[str, Any] = {}) -> Any:
    """Return a nest with each optimizer, schedule, metric and variable replaced by its blueprint.

    `weights` are the variables that an optimizer may update, by name.
    """
    seen: dict[int, Any] = {}

    def describe(value: Any) -> Any:
        if id(value) in seen:
            return seen[id(value)]
        if isinstance(value, keras.Variable):
            plain = VariableBlueprint(tuple(value.shape), value.dtype, value.name)
            return seen.setdefault(id(value), plain)
        if keras.ops.is_tensor(value):
            return TensorBlueprint(keras.ops.convert_to_numpy(value))
        if isinstance(value, _COPIED):
            return describe_object(value)
        return _map_container(describe, value)

    def describe_object(owner: Any) -> Blueprint:
        is_optimizer = isinstance(owner, keras.optimizers.Optimizer)
        names = weights if is_optimizer else {}
        undecayed = [x for x in names if private.is_excluded_by_variable(owner, weights[x])]
        # On torch, Keras swaps a stock optimizer's class for one that no other backend has.
        kind = next(x for x in type(owner).__mro__ if not _is_for_one_backend(x))
        blueprint = seen[id(owner)] = Blueprint(kind, {}, undecayed)
        for name, value in _attributes(owner):
            is_slots = is_optimizer and _holds_slots(value)  # `build` makes these again.
            blueprint.attributes[name] = _plain_type(value)() if is_slots else describe(value)
        return blueprint

    return describe(root)


def construct(root: Any, weights: Mapping[str, Any] = {}) -> tuple[Any, list[Any]]:
    """Return fresh objects for a nest of blueprints, and the variables that were made for them."""
    seen: dict[int, Any] = {}

    def make(value: Any) -> Any:
        if id(value) in seen:
            return seen[id(value)]
        if isinstance(value, VariableBlueprint):
            variable = keras.Variable("zeros", value.shape, value.dtype, False, name=value.name)
            return seen.setdefault(id(value), variable)
        if isinstance(value, TensorBlueprint):
            return keras.ops.convert_to_tensor(value.values.copy())
        if isinstance(value, Blueprint):
            return make_object(value)
        if isinstance(value, _CONTAINERS):
            return _map_container(make, value)
        # The stateless scope of a pass protects the variables of layers and seed generators.
        is_shared = callable(value) or isinstance(value, keras.random.SeedGenerator)
        return value if is_shared else copy.deepcopy(value)

    def make_object(blueprint: Blueprint) -> Any:
        kind: Any = blueprint.kind
        owner = seen[id(blueprint)] = kind.__new__(kind)
        if isinstance(owner, keras.metrics.Metric):
            keras.metrics.Metric.__init__(owner, name="copy")
        elif isinstance(owner, keras.optimizers.Optimizer):
            keras.optimizers.Optimizer.__init__(owner, 0.0, name="copy")
            private.exclude_variables(
                owner, (weights[x] for x in blueprint.undecayed if x in weights)
            )
        for name, value in blueprint.attributes.items():
            setattr(owner, name, make(value))
        return owner

    return make(root), [each for each in seen.values() if isinstance(each, keras.Variable)]


def settings_in(root: Any) -> str:
    """Return a text that changes when a number, flag or word in a nest of blueprints does."""
    found: list[Any] = []
    seen: set[int] = set()

    def visit(value: Any) -> None:
        if isinstance(value, numbers.Number | str):
            found.append(value)
        elif isinstance(value, Blueprint | keras.losses.Loss) and id(value) not in seen:
            seen.add(id(value))
            visit(value.attributes if isinstance(value, Blueprint) else vars(value))
        else:
            _map_container(visit, value)

    visit(root)
    return repr(found)


@dataclass(frozen=True)
class OptimizerVariable:
    """One variable of an optimizer's state.

    Attributes:
        variable: The variable.
        attribute: The name of the attribute that holds it, such as "_velocities".
        owner: The optimizer or schedule that has this attribute.
        weight: The name of the weight whose slot it is, or None for one such as the step count.
    """

    variable: Any
    attribute: str
    owner: Any
    weight: str | None


def state_of(optimizer: Any, weights: Mapping[str, Any]) -> dict[str, OptimizerVariable]:
    """Return an optimizer's shared variables, and the slots of these weights.

    The keys are the same for a copy, even one that was built for fewer weights.
    """
    names = {id(weight): name for name, weight in weights.items()}
    found: dict[str, OptimizerVariable] = {}
    seen: set[int] = set()

    def visit(value: Any, key: str, attribute: str, owner: Any, weight: str | None) -> None:
        if isinstance(value, (keras.Variable, *_COPIED)):
            if id(value) in seen:
                return
            seen.add(id(value))
        if isinstance(value, keras.Variable):
            found[key] = OptimizerVariable(value, attribute, owner, weight)
        elif isinstance(value, _COPIED):
            for name, held in _attributes(value):
                visit(held, f"{key}.{name}", name, value, None)
        elif (
            weight is None and isinstance(owner, keras.optimizers.Optimizer) and _holds_slots(value)
        ):
            for variable, slot in _slots_by_weight(owner, value):
                if name := names.get(id(variable), ""):
                    visit(slot, f"{key}[{name}]", attribute, owner, name)
        elif isinstance(value, _CONTAINERS):
            for at, held in value.items() if isinstance(value, dict) else enumerate(value):
                visit(held, f"{key}[{at}]", attribute, owner, weight)

    visit(optimizer, "", "", None, None)
    return found


def _slots_by_weight(optimizer: Any, slots: Any) -> Iterator[tuple[Any, Any]]:
    """Keras's convention is a list in the order of the weights. Some use a dict by their paths."""
    weights = private.own_optimized_variables(optimizer)
    if isinstance(slots, dict):
        return ((weight, slots[weight.path]) for weight in weights if weight.path in slots)
    return zip(weights, slots if len(slots) == len(weights) else (), strict=False)


def _attributes(owner: Any) -> list[tuple[str, Any]]:
    is_metric = isinstance(owner, keras.metrics.Metric)
    left_out = private.LAYER_BOOKKEEPING | private.METRIC_BOOKKEEPING if is_metric else _LEFT_OUT
    return [(name, value) for name, value in sorted(vars(owner).items()) if name not in left_out]


def _holds_slots(value: Any) -> bool:
    if not isinstance(value, _CONTAINERS):
        return False
    items = value.values() if isinstance(value, dict) else value
    return any(isinstance(item, keras.Variable) or _holds_slots(item) for item in items)


def _is_for_one_backend(kind: type) -> bool:
    return kind.__module__.startswith("keras.") and ".backend." in kind.__module__


def _plain_type(container: Any) -> type:
    """Keras and TensorFlow wrap containers in classes that track what is put into them."""
    return next(kind for kind in _CONTAINERS if isinstance(container, kind))


def _map_container(change: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return _plain_type(value)((key, change(item)) for key, item in value.items())
    return _plain_type(value)(map(change, value)) if isinstance(value, _CONTAINERS) else value
