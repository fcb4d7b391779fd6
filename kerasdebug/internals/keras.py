"""What kerasdebug uses of Keras's private attributes, and of the frames on its call stack."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

import keras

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
    | {"_distribute_strategy", "_distribute_reduction_method"}
)
"""What `compile` and `fit` leave on a model."""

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
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Any, mask: Any) -> None:
    """Attach a mask to a tensor, or take its mask off with None."""
    if mask is not None or hasattr(tensor, "_keras_mask"):
        tensor._keras_mask = mask


def stored_value(variable: Any) -> Any:
    """Return a variable's own value, whatever scope is open. None while JAX's `fit` holds it."""
    return variable._value


def assign_outside_scopes(variable: Any, value: Any) -> None:
    """Write to the real variable, even inside a `keras.StatelessScope`."""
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


def set_jax_state(model: Any, state: Sequence[Any]) -> None:
    """Hand JAX's `fit` the state that a training step returned."""
    model._jax_state = dict(zip((f"{x}_variables" for x in _JAX_STATE), state, strict=True))


def jax_metric_values(model: Any) -> Sequence[Any]:
    """Return the values of `model.metrics_variables` between two steps of JAX's `fit`."""
    values: Sequence[Any] = model._jax_state["metrics_variables"]
    return values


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
