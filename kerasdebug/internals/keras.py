"""What kerasdebug uses of Keras's private attributes, and of the frames on its call stack.

The modules under `keras.src` are installed with Keras, but are not part of its public API. They are
used only where that API has no equivalent, and a new version of Keras may move them.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import keras
import numpy as np

from kerasdebug.internals.python import calling_frames

LAYER_POLICY = "_dtype_policy"
"""Holds a layer's policy. The public setter would write into a map that other layers share."""
DTYPE = "_dtype"
"""Holds the dtype of a variable, an input layer or a symbolic tensor."""
VARIABLE_VALUE = "_value"
"""Holds the backend's own variable or array behind a Keras variable."""
LAYER_LOSSES = "_losses"
"""Holds the list that a layer's `add_loss` appends to."""
VARIABLE_SETTINGS = ("_autocast", "_path")
"""Hold whether a variable is read in the compute dtype, and its path."""
WRAPPED_METHODS = ("build", "quantize")
"""Keras replaces these with closures over their layer. Newer versions leave `quantize` alone."""
LAYER_BOOKKEEPING = frozenset(
    {"_tracker", "_tracked", "_torch_params", "_outbound_nodes", "_called"}
    | {LAYER_LOSSES, "_loss_ids", "_losses_override"}
    # TensorFlow's checkpoints and SavedModels.
    | {"_self_setattr_tracking", "_self_update_uid", "_self_name_based_restores"}
    | {"_self_unconditional_checkpoint_dependencies", "_self_unconditional_dependency_names"}
    | {"_self_unconditional_deferred_dependencies", "_self_saveable_object_factories"}
    | {"_saved_model_inputs_spec", "_saved_model_arg_spec"}
    # Flax NNX.
    | {"_pytree__state", "_pytree__nodes", "_object__state", "_object__nodes"}
)
"""What Keras and the backends keep on a layer for their own use.

These are whole names and never prefixes, since a layer may have a `_self_attention` of its own.
"""
TRAINING_STATE = frozenset(
    {"train_function", "test_function", "predict_function", "compiled", "ddp_model"}
    | {"stop_training", "stop_evaluating", "stop_predicting", "_loss_tracker", "_initial_epoch"}
    | {"_compile_config", "_compile_loss", "_compile_metrics", "_compiled_trainable_state"}
    | {"_jax_state", "_jax_state_synced", "_eval_epoch_iterator"}
    | {"_trainable_variable_shardings", "_non_trainable_variable_shardings"}
    | {"_optimizer_variable_shardings", "_metrics_variable_shardings"}
    | {"_distribute_strategy", "_distribute_reduction_method"}
)
"""What `compile` and `fit` leave on a model."""
OPTIMIZER_BOOKKEEPING = frozenset(
    {"built", "_lock", "_variables", "_trainable_variables", "_trainable_variables_indices"}
    | {"_distribution_strategy", "_var_to_optimizer_idx", "_weight_decay_by_var_key"}
    | {"_exclude_from_weight_decay", "_exclude_from_weight_decay_cache"}
)
"""What ties an optimizer to the very variables that it was built for."""
OPTIMIZER_STEP_COUNT = "_iterations"
"""Holds the variable that counts an optimizer's steps, those that only accumulate too."""
METRIC_BOOKKEEPING = frozenset({"_variables", "_metrics"})
"""The lists in which a metric tracks its variables and its inner metrics."""
COMPILED_LOSS = "_compile_loss"
"""Holds the object that `compute_loss` calls for the losses that `compile` was given."""
LOSSES_OVERRIDE = "_losses_override"
"""Holds a list that `layer.losses` returns in place of the real ones, unless it is empty."""
CPU_ONLY = "_cpu_only"
# The function that a metric such as `MeanMetricWrapper` takes the mean of.
METRIC_FUNCTION = "_fn"
"""Names the cached function that tells TensorFlow's convolutions whether there is no GPU."""

_JAX_STATE = ("trainable", "non_trainable", "optimizer", "metrics")


def all_layers(layer: Any) -> list[Any]:
    """Return a layer and all the layers below it. Only models list their sublayers in public."""
    layers: list[Any] = layer._flatten_layers()
    return layers


def own_variables(layer: Any) -> list[Any]:
    """Return a layer's weights, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def sublayers(layer: Any) -> list[Any]:
    """Return the layers directly below a layer."""
    return list(layer._layers)


def created_as_trainable(layer: Any) -> list[Any]:
    """Return the weights that a layer created as trainable, even if it was frozen later."""
    return list(layer._trainable_variables)


def call_context(layer: Any) -> dict[str, Any]:
    """Return the arguments, such as `training`, that the calling layers hand down to this one."""
    context = layer._get_call_context()
    return {name: context.get_value(name) for name in layer._call_context_args}


def layer_that_made(symbolic_tensor: Any) -> Any:
    """Return the layer or operation whose output a tensor of a functional model is."""
    return symbolic_tensor._keras_history.operation


def get_mask(tensor: Any) -> Any:
    """Return the mask that Keras has attached to a tensor, or None."""
    return _masking().get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    """Attach a mask to a tensor, or take its mask off with None."""
    if mask is not None or get_mask(tensor) is not None:
        _masking().set_keras_mask(tensor, mask)


def _masking() -> Any:
    """Return the private module that reads and sets masks. No public function does that.

    A mask is an attribute of its tensor, or is kept in a table where it can't be, as on JAX.
    """
    return sys.modules["keras.src.backend.common.masking"]


def stored_value(variable: Any) -> Any:
    """Return a variable's own value, whatever scope is open. None while JAX's `fit` holds it."""
    return variable._value


def assign_outside_scopes(variable: Any, value: Any) -> None:
    """Write to the real variable, even inside a `keras.StatelessScope`."""
    with outside_stateless_scope():  # On torch, Keras 3.10 would write to the scope's value.
        variable._direct_assign(value)


def autocasts(variable: Any) -> bool:
    """Return whether a layer reads this variable in its compute dtype."""
    return bool(getattr(variable, "_autocast", True))


def initial_seed(generator: Any) -> Any:
    """Return the `seed` argument that a `keras.random.SeedGenerator` was made with."""
    return generator._initial_seed


def optimized_variables(optimizer: Any) -> list[Any]:
    """Return the variables that an optimizer was built for."""
    return list(getattr(optimizer, "inner_optimizer", optimizer)._trainable_variables)


def has_strategy(model: Any) -> bool:
    """Return whether a model was made inside the scope of a `tf.distribute` strategy."""
    return getattr(model, "_distribute_strategy", None) is not None


def training_loss(model: Any, x: Any, y: Any, predictions: Any, sample_weight: Any) -> Any:
    """Return `compute_loss` as `fit` calls it: with `training`, only if it takes that."""
    return model._compute_loss(x, y, predictions, sample_weight, True)


def tracks_each_output_loss(model: Any) -> bool:
    """Return whether the logs of `fit` have a loss for each of the model's outputs."""
    return bool(getattr(model._compile_loss, "metrics", ()))


def compiled_loss_arguments(model: Any) -> tuple[type, tuple[Any, ...], Any] | None:
    """Return the class, arguments and output names of what holds `compile`'s losses, if any."""
    if (loss := model._compile_loss) is None:
        return None
    return type(loss), (loss._user_loss, loss._user_loss_weights), loss.output_names


def compiled_metrics_arguments(model: Any) -> tuple[type, tuple[Any, ...], Any] | None:
    """Return the same for `compile`'s metrics and weighted metrics."""
    if (held := model._compile_metrics) is None:
        return None
    return type(held), (held._user_metrics, held._user_weighted_metrics), held.output_names


def loss_terms_of(compiled_loss: Any) -> list[tuple[str, Any]]:
    """Return the output's name and the `Loss` of each term of a compiled loss that was called."""
    return [(term.name, term.loss) for term in compiled_loss._flat_losses]


def keep_one_term(compiled_loss: Any, position: int) -> None:
    """Make a compiled loss that has not been called yet compute only one of its terms."""
    build = compiled_loss.build

    def build_one(*args: Any) -> None:
        build(*args)
        forget_uninitialized(compiled_loss.variables)
        compiled_loss._flat_losses = [compiled_loss._flat_losses[position]]
        compiled_loss._metrics.clear()

    compiled_loss.build = build_one


def is_excluded_by_variable(optimizer: Any, weight: Any) -> bool:
    """Return whether `exclude_from_weight_decay` was given this weight in its `var_list`."""
    return optimizer._var_key(weight) in getattr(optimizer, "_exclude_from_weight_decay", ())


def exclude_variables(optimizer: Any, weights: Iterable[Any]) -> None:
    """Exclude these weights from weight decay, besides those that are excluded by name."""
    optimizer._exclude_from_weight_decay = set(map(optimizer._var_key, weights))


def own_optimized_variables(optimizer: Any) -> list[Any]:
    """Return the variables that an optimizer was built for, even if it wraps another."""
    return list(optimizer._trainable_variables)


def set_path(variable: Any, path: str) -> None:
    """Give a variable another's path, by which some optimizers choose how to update it."""
    variable._path = path


def object_registry() -> Any:
    """Return the module whose `get_registered_name` saving calls for each custom object."""
    return sys.modules[keras.saving.get_registered_name.__module__]


def load_archive(file: Any, compiled: bool) -> Any:
    """Load a model in safe mode from an open .keras file. The public function goes by the name."""
    saving = sys.modules["keras.src.saving.saving_lib"]
    return saving.load_model(file, compile=compiled, safe_mode=True)


def node_reader() -> tuple[Any, str]:
    """Return the module and the name of the function that finds a saved call's arguments.

    A functional model's `from_config` calls it with `(call, layers)` at each try of a call.
    """
    return sys.modules["keras.src.models.functional"], "deserialize_node"


def _global_state() -> Any:
    return sys.modules[keras.StatelessScope.__module__].global_state


def torch_devices() -> tuple[str, str]:
    """Return Keras's default torch device, and the one that it puts tensors on here and now."""
    core = backend_module("torch", "core")
    return str(core.DEFAULT_DEVICE), str(core.get_device())


def backend_module(backend: str, name: str) -> Any:
    """Return a module of a Keras backend, such as "nn". Newer versions keep these in `ops`."""
    start = f"keras.src.backend.{backend}"
    return sys.modules.get(f"{start}.ops.{name}") or sys.modules[f"{start}.{name}"]


def current_stateless_scope() -> Any:
    """Return the innermost open `keras.StatelessScope`, or None."""
    return _global_state().get_global_attribute("stateless_scope")


@contextlib.contextmanager
def outside_stateless_scope() -> Iterator[None]:
    """Suspend the open `keras.StatelessScope`, in which no variable can be given a first value."""
    scope = current_stateless_scope()
    _global_state().set_global_attribute("stateless_scope", None)
    try:
        yield
    finally:
        _global_state().set_global_attribute("stateless_scope", scope)


def forget_uninitialized(variables: Iterable[Any]) -> None:
    """Keep Keras from allocating these variables when the scope that they were made in ends."""
    forgotten = set(map(id, variables))
    waiting = _global_state().get_global_attribute("uninitialized_variables") or []
    waiting[:] = [variable for variable in waiting if id(variable) not in forgotten]


def attach_logits(probabilities: Any, logits: Any) -> None:
    """Leave the logits on a tensor, as Keras's softmax and sigmoid do where they can."""
    with contextlib.suppress(AttributeError):
        probabilities._keras_logits = logits


def set_jax_state(model: Any, state: Sequence[Any]) -> None:
    """Hand JAX's `fit` the state that a training step returned."""
    model._jax_state = dict(zip((f"{x}_variables" for x in _JAX_STATE), state, strict=True))


def arrays_given_to_fit() -> tuple[Any, ...]:
    """Return the inputs and labels of the `fit` that is beginning, and then those of validation.

    Each is None unless it is one array, or a pandas table or column.
    """
    running = running_callback_list("on_train_begin")
    found = map((running[1].f_locals if running else {}).get, ("x", "y", "val_x", "val_y"))
    return tuple(x if isinstance(x, np.ndarray) or hasattr(x, "iloc") else None for x in found)


def running_callback_list(hook: str) -> tuple[Any, FrameType] | None:
    """Return the `CallbackList` whose method `hook` is running, and the frame that called it.

    That frame is normally `fit`'s. Keras passes a callback neither. None if no list is running.
    """
    for frame in calling_frames():
        if frame.f_code.co_name == hook and frame.f_back is not None:
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.callbacks.CallbackList):
                return owner, frame.f_back
    return None
