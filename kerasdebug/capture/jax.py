"""The JAX backend."""

import builtins
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.extend.core
import keras
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import (
    Backend,
    FetchedBatches,
    FlatFunction,
    Function,
    Marked,
    PendingStep,
    Shapes,
    StopStep,
    is_cpu,
    take,
)
from kerasdebug.capture.calls import Slot, Tensor
from kerasdebug.capture.intercept import borrow, intercept, intercept_all
from kerasdebug.diff.judging.arithmetic import Arithmetic, Product
from kerasdebug.errors import UsageError
from kerasdebug.internals.keras import set_jax_state

_RANDOM = (
    *("bernoulli", "uniform", "normal", "truncated_normal", "randint"),
    *("categorical", "permutation", "gamma", "beta", "binomial"),
)
# For each value of `jax_default_matmul_precision` that rounds: the format on a GPU, and on a TPU.
_PRODUCT_FORMATS = {
    **dict.fromkeys(("default", "bfloat16"), ("TF32", "bfloat16")),
    **dict.fromkeys(("high", "tensorfloat32", "TF32_TF32_F32", "BF16_BF16_F32_X3"), ("TF32",) * 2),
    **dict.fromkeys(("BF16_BF16_F32", "BF16_BF16_BF16"), ("bfloat16",) * 2),
    **dict.fromkeys(("F16_F16_F32", "F16_F16_F16"), ("float16",) * 2),
}
_TF32_OFF = "call jax.config.update('jax_default_matmul_precision', 'highest')"
_KERAS_VERSION = tuple(int(part) for part in re.findall(r"\d+", keras.__version__)[:2])
_STACKS_GROUPS = _KERAS_VERSION >= (3, 16)
_trace_state = getattr(jax.extend.core, "get_opaque_trace_state", None) or (
    jax.core.get_opaque_trace_state
)


class Jax(Backend):
    name = "jax"
    gives_metrics_the_mask = False  # They leave `value_and_grad` as new arrays.
    executions = {"eager": "eager", "xla": "xla", "compiled": "xla"}  # noqa: RUF012
    is_stateful = False
    activations = jax.nn
    cudnn_layers = (keras.layers.LSTM,)
    random_functions = tuple((jax.random, name) for name in _RANDOM)

    @functools.cached_property
    def _devices(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for platform in dict.fromkeys([jax.default_backend(), "cpu"]):
            with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
                devices = enumerate(jax.local_devices(backend=platform))
                found |= {f"{platform.lower()}:{index}": device for index, device in devices}
        return found

    def version(self) -> str:
        return str(jax.__version__)

    def devices(self) -> list[str]:
        return list(self._devices)

    def hardware(self, device: str) -> str | None:
        return None if device.startswith("cpu") else str(self._devices[device].device_kind)

    def arithmetic(self, device: str) -> Arithmetic:
        setting = jax.config.jax_default_matmul_precision or "default"
        capability = str(getattr(self._devices[device], "compute_capability", "0"))
        on_gpu, on_tpu = _PRODUCT_FORMATS.get(setting, (None, None))
        name = on_gpu if re.match(r"([89]|\d\d)\.", capability) else None
        name = on_tpu if device.startswith("tpu") else name
        return Arithmetic.of_products(name, _TF32_OFF) if name else Arithmetic()

    def exact_products(self, device: str) -> AbstractContextManager[Any]:
        if is_cpu(device) and jax.config.jax_default_matmul_precision is None:
            return contextlib.nullcontext()  # Under a new setting, all is compiled again.
        scope: AbstractContextManager[Any] = jax.default_matmul_precision("highest")
        return scope

    def products_in(self, run: Callable[[], Any]) -> set[Product]:
        def traced() -> None:
            run()

        # One switch rules all products. The text shows those inside loops and functions too.
        program = str(jax.make_jaxpr(traced)())
        return {"matmul"} if re.search("dot_general|conv_general|ragged_dot", program) else set()

    def on_device(self, device: str) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = jax.default_device(self._devices[device])
        return scope

    def device_of(self, tensor: Tensor) -> str:
        held = jax.tree.leaves(tensor)[0].devices()
        return next(name for name, device in self._devices.items() if device in held)

    def place(self, value: Tensor, device: str) -> Tensor:
        home = self._devices[device]
        is_placed = isinstance(value, jax.Array) and not self.is_traced(value)
        if is_placed and value.sharding.device_set == {home}:
            return value
        return jax.device_put(value, home)

    def is_traced(self, tensor: Tensor) -> bool:
        return isinstance(jax.tree.leaves(tensor)[0], jax.core.Tracer)

    def to_host(self, tensor: Tensor) -> Tensor:
        return super().to_host(tensor) if "cpu:0" in self._devices else tensor

    @contextlib.contextmanager
    def confined(self, device: str, execution: str, layers: Sequence[Any]) -> Iterator[None]:
        def moved(layer: Any) -> dict[str, Any]:
            held = {k: x for k, x in vars(layer).items() if isinstance(x, jax.Array)}
            with jax.ensure_compile_time_eval():
                return {
                    name: self.place(x, device)
                    for name, x in held.items()
                    if not self.is_traced(x) and x.committed
                }

        # A constant that was computed from a weight or an input is tied to that one's device.
        constants = [(x, moved(x)) for x in layers] if self.accelerator else []
        with super().confined(device, execution, layers), borrow(constants):
            yield

    def compile(self, function: FlatFunction, execution: str) -> FlatFunction:
        if jax.config.jax_disable_jit:
            raise UsageError(
                "'xla' would compile nothing, because jax_disable_jit is on. Switch it off, or "
                "choose an 'eager' target."
            )
        compiled: Any = None
        compiled_for = None

        def run(tensors: list[Tensor]) -> list[Tensor]:
            nonlocal compiled, compiled_for
            # Sparse tensors of one shape may still hold different numbers of values.
            sizes = [getattr(tensor, "nse", None) for tensor in tensors]
            if sizes != compiled_for:
                # Ahead of time: jit compiles again when weights become committed to their device.
                compiled, compiled_for = jax.jit(function).lower(tensors).compile(), sizes
            return list(compiled(tensors))

        return run

    def current_scope(self) -> Any:
        return _trace_state("flax")  # The argument is required by old versions, and ignored.

    def isolated(self, layers: Sequence[Any]) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def without_remat(self) -> AbstractContextManager[Any]:
        def plain(original: Function, fun: Function | None = None, **options: Any) -> Any:
            return original(**options) if fun is None else fun

        return intercept_all((jax, name, plain) for name in ("checkpoint", "remat"))

    def first_nonfinite_op(self, run: Callable[[], Any]) -> str | None:
        try:
            silence = intercept(builtins, "print", lambda *args, **kwargs: None)
            with silence, jax.debug_infs(True), jax.debug_nans(True):
                run()
        except Exception as error:
            found = re.search(r"invalid value \(\w+\) encountered in (?:jit\()?(\w+)", str(error))
            return found and found[1]
        return None

    def pull_back(self, run: Marked, shapes: Shapes) -> dict[Slot, Tensor]:
        # Only arguments have gradients, so each marked tensor is tied to an argument of zeros.
        places = {slot: place for place, slot in enumerate(shapes)}
        zeros = {shape: jax.numpy.zeros(shape) for shape in set(shapes.values())}
        marked: list[Slot] = []

        def forward(offsets: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            def mark(slot: Slot, tensor: Tensor) -> Tensor:
                marked.append(slot)
                return _tied(tensor, offsets[places[slot]].astype(tensor.dtype))

            ends = run(mark)
            return [tensor for tensor, _ in ends], [seed for _, seed in ends]

        _, backward, seeds = jax.vjp(forward, [zeros[s] for s in shapes.values()], has_aux=True)
        (gradients,) = backward(seeds)
        return {slot: gradients[places[slot]] for slot in marked}

    def training_execution(self, model: Any) -> str:
        compiled = model.jit_compile and not model.run_eagerly and not jax.config.jax_disable_jit
        return "xla" if compiled else "eager"

    def open_step(self, model: Any, arguments: tuple[Any, ...]) -> PendingStep:
        state, iterator = arguments
        stacked = _STACKS_GROUPS and model.steps_per_execution > 1
        items, waited = take(iterator, 1 if stacked else model.steps_per_execution)
        batches = self.batches_in(model, items)
        return PendingStep(batches, (state, iter(items)), _by_id(model, state), waited)

    def run_step(self, run: Function, arguments: tuple[Any, ...]) -> tuple[Any, FetchedBatches]:
        (state, iterator), fetched = arguments, FetchedBatches([])
        noted = map(fetched.noting, itertools.repeat(iterator.__next__))
        return run(state, noted), fetched

    def batches_in(self, model: Any, items: list[Any]) -> list[Any]:
        return _unstack(items[0]) if _STACKS_GROUPS and model.steps_per_execution > 1 else items

    def logs_in(self, result: Any) -> Any:
        return result[0]

    def state_in(self, model: Any, result: Any) -> Mapping[int, Tensor]:
        # `fit` is about to do this. Done now, an interrupt of ours can't lose the weights.
        set_jax_state(model, result[1])
        return _by_id(model, result[1])

    def abandon_step(self, model: Any, pending: PendingStep) -> None:
        # `fit` has emptied the variables, and fills them again only from a step that finished.
        for variable in itertools.chain(*_state_variables(model)):
            variable.assign(pending.state[id(variable)])

    @contextlib.contextmanager
    def stopping_at_gradient(self) -> Iterator[None]:
        def forward_only(original: Any, function: Any, *options: Any, **keywords: Any) -> Any:
            def run(*args: Any, **kwargs: Any) -> None:
                result = function(*args, **kwargs)
                raise StopStep(result[0] if isinstance(result, tuple) else result)

            return run

        with intercept(jax, "grad", forward_only), intercept(jax, "value_and_grad", forward_only):
            yield

    def call_train_step(self, model: Any, batch: Any, state: Mapping[int, Tensor]) -> Any:
        return self.step_with_state(model, batch, state)[0]

    def step_with_state(
        self, model: Any, batch: Any, state: Mapping[int, Tensor]
    ) -> tuple[Any, dict[int, Tensor]]:
        values = tuple(
            [state[id(v)] if state else v.value for v in variables]
            for variables in _state_variables(model)
        )
        logs, after = model.train_step(values, batch)
        return logs, _by_id(model, after)

    @contextlib.contextmanager
    def differentiating(
        self, model: Any, recorded: list[dict[Any, Tensor]], watch: Callable[[], Any]
    ) -> Iterator[None]:
        value_and_grad, scope = jax.value_and_grad, self.current_scope()

        def carrying(
            original: Any, function: Any, argnums: Any = 0, has_aux: bool = False, **options: Any
        ) -> Any:
            if self.current_scope() != scope:  # A gradient inside a gradient, as in a penalty.
                return original(function, argnums, has_aux, **options)
            added: list[tuple[dict[Any, Tensor], Any]] = []

            def with_recorded(*args: Any, **kwargs: Any) -> Any:
                before = [set(tensors) for tensors in recorded]
                with watch():
                    result = function(*args, **kwargs)
                added[:] = [
                    (tensors, key)
                    for tensors, old in zip(recorded, before, strict=True)
                    for key in tensors
                    if key not in old
                ]
                value, aux = result if has_aux else (result, None)
                return value, (aux, [tensors[key] for tensors, key in added])

            def run(*args: Any, **kwargs: Any) -> Any:
                differentiate = value_and_grad(with_recorded, argnums, True, **options)
                (value, (aux, carried)), gradients = differentiate(*args, **kwargs)
                for (tensors, key), tensor in zip(added, carried, strict=True):
                    tensors[key] = tensor
                if original is value_and_grad:
                    return ((value, aux) if has_aux else value), gradients
                return (gradients, aux) if has_aux else gradients

            return run

        with intercept(jax, "grad", carrying), intercept(jax, "value_and_grad", carrying):
            yield

    def metric_parts(self, model: Any, variables: list[Any], result: Any) -> list[list[Tensor]]:
        # Filling the variables again, as `Callback.model` does, would copy the whole state.
        values = dict(zip(map(id, model.metrics_variables), result[1][-1], strict=True))
        return [[values[id(variable)]] for variable in variables]

    def apply_update(self, optimizer: Any, gradients: list[Any], weights: list[Any]) -> None:
        def branch(original: Function, pred: Any, true_fun: Any, false_fun: Any, *rest: Any) -> Any:
            # Run eagerly, `cond` would compile the whole update of a loss scaler at every check.
            if isinstance(pred, jax.core.Tracer):
                return original(pred, true_fun, false_fun, *rest)
            return (true_fun if pred else false_fun)(*rest)

        state, values = ([v.value for v in part] for part in (optimizer.variables, weights))
        with intercept(jax.lax, "cond", branch):
            values, state = optimizer.stateless_apply(state, gradients, values)
        for variable, value in zip([*weights, *optimizer.variables], values + state, strict=True):
            variable.assign(value)

    def dense(self, gradient: Any) -> Tensor:
        return gradient.todense() if hasattr(gradient, "todense") else gradient

    def variables_of(self, layer: Any) -> list[Any]:
        return [*layer.variables, *layer.metrics_variables]  # `fit` empties these too.

    def _as_array(self, tensor: Tensor) -> Array:
        dense = tensor if isinstance(tensor, jax.Array) else keras.ops.convert_to_numpy(tensor)
        return np.asarray(dense)

    def fetch(self, tensors: Sequence[Tensor]) -> list[Array]:
        # It starts every copy before it waits. Joining them would need a compilation.
        return list(jax.device_get(list(tensors)))

    def fused(self, function: Function) -> Function:
        def run(tensors: list[Tensor], *settings: Any) -> Any:
            return jax.jit(function, static_argnums=range(1, 1 + len(settings)))(tensors, *settings)

        return run

    def in_turn(self, function: Function, makers: Sequence[Callable[[], Tensor]]) -> Tensor:
        # Outside of a loop, XLA would compile `function` for each, and run them side by side.
        turns = jax.numpy.arange(len(makers))
        results = jax.lax.map(lambda turn: function(jax.lax.switch(turn, makers)), turns)
        return results.reshape(-1, *results.shape[2:])


@jax.custom_jvp
def _tied(tensor: Tensor, zeros: Tensor) -> Tensor:
    """It acts as `tensor + zeros`, which eager JAX would compile and run for each shape."""
    return tensor


_tied.defjvp(lambda values, tangents: (values[0], jax.lax.add(*tangents)))


def _state_variables(model: Any) -> tuple[list[Any], ...]:
    """The variables behind each part of the state that `train_step` takes."""
    return (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables if model.optimizer else [],
        model.metrics_variables,
    )


def _by_id(model: Any, state: Any) -> dict[int, Tensor]:
    return {
        id(variable): value
        for variables, part in zip(_state_variables(model), state, strict=True)
        for variable, value in zip(variables, part, strict=True)
    }


def _unstack(group: Any) -> list[Any]:
    if type(group).__name__ == "PartialBatchList":  # Batches of unequal shapes are not stacked.
        return list(group)
    size = len(jax.tree.leaves(group)[0])
    return [jax.tree.map(lambda stack, at=at: stack[at], group) for at in range(size)]


BACKEND = Jax()
