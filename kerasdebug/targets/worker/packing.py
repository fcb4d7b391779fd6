"""Copies layers to another backend, attribute by attribute.

Configs would lose much: a layer needn't have one, its sublayers would get new names, and what was
set after it was made would be gone. So each layer is pickled as it stands, less what belongs to
its backend, and the worker puts its own backend's bookkeeping in that place.
"""

import io
import sys
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import keras

from kerasdebug.capture.backend import Backend, dtype_of
from kerasdebug.errors import UsageError, brief
from kerasdebug.internals import keras as private
from kerasdebug.internals.torch import module_attributes
from kerasdebug.targets.worker import unpacking
from kerasdebug.targets.worker.own_code import own_code_by_value
from kerasdebug.targets.worker.portability import library_of
from kerasdebug.targets.worker.unpacking import NotCopied

_COPIED_BY_ATTRIBUTE = (keras.Operation, keras.metrics.Metric, keras.losses.Loss)
_TRAINING = (keras.optimizers.Optimizer, keras.callbacks.Callback)


@dataclass(frozen=True)
class Packed:
    """A value for `unpack`.

    Attributes:
        data: The pickle.
        objects: The layers, operations and variables in it, in the order that `unpack` returns.
    """

    data: bytes
    objects: list[Any]


def pack(backend: Backend, value: Any, known: Mapping[int, int]) -> Packed:
    """Return a value as a pickle, without the values of its variables.

    `known` has the positions, by `id`, of the objects that the worker has already.
    """
    with own_code_by_value():
        try:
            return _Packer(backend, known).pack(value)
        except Exception:
            return _Packer(backend, known, skips_unpicklable=True).pack(value)


class _Packer(cloudpickle.Pickler):
    """Writes each layer empty, and its attributes later, so that a deep model needs no deep stack.

    With `skips_unpicklable`, it tries each attribute first, and leaves out those that fail.
    """

    def __init__(self, backend: Backend, known: Mapping[int, int], skips_unpicklable: bool = False):
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._backend = backend
        self._known = known
        self._skips_unpicklable = skips_unpicklable
        self._objects: list[Any] = []
        self._seen: set[int] = set()

    def pack(self, value: Any) -> Packed:
        self.dump(value)
        for owner in self._objects:  # It grows on the way.
            self.dump((owner, self._state_of(owner)))
        self.dump(None)
        return Packed(self._file.getvalue(), self._objects)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if id(obj) in self._known:
            return unpacking.known, (self._known[id(obj)],)
        if isinstance(obj, (*_COPIED_BY_ATTRIBUTE, keras.Variable)):
            return self._without_attributes(obj)
        if isinstance(obj, keras.random.SeedGenerator):
            return keras.random.SeedGenerator, (private.initial_seed(obj), obj.name)
        if isinstance(obj, _TRAINING):
            return NotCopied, (f"it uses a {kind.__name__}, which stays with the training",)
        is_keras = kind.__module__.startswith("keras.")
        if is_keras and kind.__name__ == "DynamicBackend":
            return kind, ()
        # Both Keras and TensorFlow wrap the containers that a layer holds, to track their contents.
        is_wrapper = library_of(obj) == "tensorflow" and kind.__name__.endswith("Wrapper")
        if is_wrapper or (is_keras and kind.__name__.startswith("Tracked")):
            for plain in (list, OrderedDict, dict, set, tuple):
                if isinstance(obj, plain) and not hasattr(obj, "_fields"):
                    return plain, (plain(obj),)
        if library_of(obj) and keras.ops.is_tensor(obj):
            return unpacking.tensor, (self._backend.to_numpy(obj), dtype_of(obj))
        return super().reducer_override(obj)

    def _without_attributes(self, obj: Any) -> Any:
        if id(obj) not in self._seen:
            self._seen.add(id(obj))
            self._objects.append(obj)
        if isinstance(obj, keras.Variable):
            return unpacking.variable, (tuple(obj.shape), obj.dtype, obj.trainable, obj.name)
        if self._skips_unpicklable and (reason := self._pickling_error(type(obj))):
            raise UsageError(
                f"The class of {obj.name!r}, {type(obj).__name__}, can't be sent to another "
                f"backend's process ({reason}). Its code uses a global or a class attribute that "
                "can't be pickled: create that inside the method, or keep it on the layer."
            )
        # Keras changes the bases of a subclass when it is first made from inputs and outputs.
        is_graph = isinstance(obj, keras.Function) and isinstance(obj, keras.Model)
        models = [x for x in type(obj).__mro__ if is_graph and issubclass(x, keras.Model)]
        ancestry = [(x, x.__bases__) for x in models if not x.__module__.startswith("keras.")]
        return unpacking.empty_object, (type(obj), ancestry)

    def _state_of(self, owner: Any) -> dict[str, Any]:
        if isinstance(owner, keras.Variable):
            return {name: getattr(owner, name) for name in private.VARIABLE_SETTINGS}
        state = attributes_of(owner)
        for name, value in state.items() if self._skips_unpicklable else ():
            if reason := self._pickling_error(value):
                state[name] = NotCopied(f"its attribute {name!r} can't be sent there ({reason})")
        return state

    def _pickling_error(self, value: Any) -> str | None:
        if value is None or type(value) in (bool, int, float, str):
            return None
        try:
            _TrialPacker(self._backend, self._known).dump(value)
        except Exception as error:
            return brief(error)
        return None


class _TrialPacker(_Packer):
    """Tries whether one attribute can be pickled, without following it into other layers."""

    def _without_attributes(self, obj: Any) -> Any:
        return object, ()


def attributes_of(owner: Any) -> dict[str, Any]:
    """Return the attributes of a layer, metric or loss, without the backend's and `fit`'s."""
    state = dict(vars(owner))
    torch = sys.modules.get("torch")
    if torch and isinstance(owner, torch.nn.Module):
        state = module_attributes(owner, blank=torch.nn.Module())
    left_out = {*private.LAYER_BOOKKEEPING}
    if isinstance(owner, keras.Model):
        left_out |= private.TRAINING_STATE
    left_out |= {x for x in private.WRAPPED_METHODS if hasattr(state.get(x), "__wrapped__")}
    return {name: value for name, value in state.items() if name not in left_out}
