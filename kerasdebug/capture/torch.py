"""The torch backend."""

import contextlib
import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import torch
import torch.utils.checkpoint
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from kerasdebug.arrays import Array
from kerasdebug.capture import torch_precision
from kerasdebug.capture.backend import (
    Backend,
    FetchedBatches,
    FlatFunction,
    Function,
    Marked,
    PendingStep,
    Shapes,
    held_by,
    is_cpu,
    stop_at_loss,
    stop_step,
)
from kerasdebug.capture.calls import Slot, Tensor
from kerasdebug.capture.intercept import intercept
from kerasdebug.capture.torch_devices import FollowingKeras, accelerators_in_use, ask, torch_name
from kerasdebug.diff.judging.arithmetic import Arithmetic, Product
from kerasdebug.errors import UsageError
from kerasdebug.internals.keras import stored_value, torch_devices
from kerasdebug.internals.torch import times_written

_RANDOM = (
    *("bernoulli", "rand", "rand_like", "randn", "randn_like", "normal"),
    *("randint", "randperm", "multinomial"),
)


# The names of the functions that multiply matrices.
_PRODUCTS: dict[Product, str] = {
    "matmul": r"matmul|mm_?$|linear|einsum|tensordot|^inner|attention|transformer|_cell$|cdist"
    r"|linalg_(?!.*norm)|matrix_|^cov$|corrcoef|affine_grid",
    "convolution": r"^conv(\dd|_|olution)",
    "rnn": r"^(lstm|gru|rnn_tanh|rnn_relu)$",
}


class _BeforeEachFunction(TorchFunctionMode):
    def __init__(self, hear_name: Callable[[str], None]) -> None:
        super().__init__()
        self._hear_name = hear_name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._hear_name(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))


class _FirstNonfinite(TorchFunctionMode):
    name: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        if self.name is None and is_float and not torch.isfinite(result).all():
            self.name = func.__name__
        return result


class Torch(Backend):
    name = "torch"
    executions = {"eager": "eager", "compiled": "compiled"}  # noqa: RUF012
    random_functions = tuple((torch, name) for name in _RANDOM)
    dropout_functions = ((torch.nn.functional, "dropout"),)
    activations = torch.nn.functional
    gradient_functions = ((torch.autograd, "backward"), (torch.autograd, "grad"))

    def __init__(self) -> None:
        self._tracing = False

    def version(self) -> str:
        return str(torch.__version__)

    def devices(self) -> list[str]:
        names = [f"gpu:{index}" for index in range(torch.cuda.device_count())]
        names += [f"xpu:{index}" for index in range(torch.xpu.device_count())]
        names += ["mps:0"] if torch.backends.mps.is_available() else []
        return list(dict.fromkeys([self.device_of(keras.ops.zeros(())), *names, "cpu:0"]))

    def hardware(self, device: str) -> str | None:
        name: str | None = ask(device, "get_device_name")
        return name or ("Apple GPU" if device.startswith("mps") else None)

    def arithmetic(self, device: str) -> Arithmetic:
        capability = ask(device, "get_device_capability")
        has_tf32 = isinstance(capability, tuple) and capability >= (8, 0)
        return torch_precision.cuda_arithmetic() if has_tf32 else Arithmetic()

    def exact_products(self, device: str) -> AbstractContextManager[Any]:
        return torch_precision.exact_products(is_cpu(device))

    def products_in(self, run: Callable[[], Any]) -> set[Product]:
        names: set[str] = set()
        with _BeforeEachFunction(names.add):
            run()
        return {kind for kind, x in _PRODUCTS.items() for name in names if re.search(x, name)}

    def on_device(self, device: str) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = keras.device(torch_name(device))
        return scope

    def device_of(self, tensor: Tensor) -> str:
        return f"{tensor.device.type.replace('cuda', 'gpu')}:{tensor.device.index or 0}"

    def place(self, value: Tensor, device: str) -> Tensor:
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            value = value.copy()
        return torch.as_tensor(value, device=torch_name(device))

    @contextlib.contextmanager
    def confined(self, device: str, execution: str, layers: Sequence[Any]) -> Iterator[None]:
        moving = FollowingKeras() if self.accelerator else contextlib.nullcontext()
        with super().confined(device, execution, layers), moving:
            yield

    def noting_accelerator_use(self, note: Callable[[], None]) -> AbstractContextManager[Any]:
        # Tensors follow Keras's device, so only a layer that enters `keras.device` gets away.
        mode: AbstractContextManager[Any] = _BeforeEachFunction(
            lambda name: None if torch_devices()[1].startswith(("cpu", "meta")) else note()
        )
        return mode

    def compile(self, function: FlatFunction, execution: str) -> FlatFunction:
        if not torch.compile(lambda: torch.compiler.is_compiling(), backend="eager")():
            raise UsageError(
                "'compiled' would compile nothing, because torch.compile is switched off (see "
                "TORCHDYNAMO_DISABLE). Switch it on, or choose an 'eager' target."
            )
        compiled = None

        def run(tensors: list[Tensor]) -> list[Tensor]:
            nonlocal compiled
            # New objects, because tracing merges arguments that happen to be one tensor.
            tensors = [tensor.detach().contiguous() for tensor in tensors]
            with torch.no_grad():
                if compiled is None:
                    graph = self._trace(function, tensors)
                    compiled = torch.compile(graph, fullgraph=True, dynamic=False)
                return list(compiled(*tensors))

        return run

    def _trace(self, function: FlatFunction, tensors: list[Tensor]) -> Any:
        """Flatten a pass into one graph: on Keras's own code, torch.compile often gives up."""
        from torch.fx.experimental.proxy_tensor import make_fx

        self._tracing = True
        try:
            # A graph can't hold a seeded generator. Its draws are replaced by the reference's.
            with intercept(keras.random.SeedGenerator, "next", lambda *args, **kwargs: (0, 0)):
                return make_fx(lambda *flat: function(list(flat)))(*tensors)
        finally:
            self._tracing = False

    def current_scope(self) -> Any:
        return None

    @contextlib.contextmanager
    def isolated(self, layers: Sequence[Any]) -> Iterator[None]:
        wrappers = [layer for layer in layers if isinstance(layer, keras.layers.TorchModuleWrapper)]
        modules = [module for wrapper in wrappers for module in wrapper.modules()]
        held = [*held_by(layers, (torch.Tensor,)), *held_by(modules, (torch.Tensor,))]
        buffers = [x for x in held if not isinstance(x, torch.nn.Parameter) and not x.is_meta]
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.no_grad())
            undo.callback(self.set_chance, self.chance())
            for buffer in buffers:
                undo.callback(_write_back, buffer, buffer.clone())
            for module in modules:
                undo.callback(setattr, module, "training", module.training)
                for name, buffer in module.named_buffers(recurse=False):
                    undo.callback(setattr, module, name, buffer)
            yield

    def without_remat(self) -> AbstractContextManager[Any]:
        def plain(original: Function, function: Function, *args: Any, **kwargs: Any) -> Any:
            options = {*inspect.signature(original).parameters, "preserve_rng_state"}
            return function(*args, **{k: v for k, v in kwargs.items() if k not in options})

        return intercept(torch.utils.checkpoint, "checkpoint", plain)

    def first_nonfinite_op(self, run: Callable[[], Any]) -> str | None:
        with contextlib.suppress(Exception), _FirstNonfinite() as mode:
            run()
        name: str | None = mode.name
        return name

    def pull_back(self, run: Marked, shapes: Shapes) -> dict[Slot, Tensor]:
        marked: dict[Slot, Tensor] = {}

        def mark(slot: Slot, tensor: Tensor) -> Tensor:
            leaf = tensor if tensor.requires_grad else tensor.detach().requires_grad_()
            marked[slot] = leaf.view_as(leaf)
            # A layer may write into its input.
            return marked[slot] if slot.role == "weight" else marked[slot].clone()

        with torch.enable_grad():
            ends = [(tensor, seed) for tensor, seed in run(mark) if tensor.requires_grad]
            if not ends or not marked:
                return {}
            tensors, seeds = zip(*ends, strict=True)
            found = torch.autograd.grad(tensors, [*marked.values()], seeds, allow_unused=True)
        pairs = zip(marked, found, strict=True)
        return {slot: gradient.to_dense() for slot, gradient in pairs if gradient is not None}

    def training_execution(self, model: Any) -> str:
        return "compiled" if model.jit_compile and not model.run_eagerly else "eager"

    def open_step(self, model: Any, arguments: tuple[Any, ...]) -> PendingStep:
        return PendingStep(list(arguments[0]), arguments, {})

    def run_step(self, run: Function, arguments: tuple[Any, ...]) -> tuple[Any, FetchedBatches]:
        fetched = FetchedBatches(list(arguments[0]), chance=self.chance())
        return run(*arguments), fetched

    def chance(self) -> Any:
        states = {device: ask(device, "get_rng_state") for device in accelerators_in_use()}
        return torch.get_rng_state(), {k: x for k, x in states.items() if x is not None}

    def set_chance(self, chance: Any) -> None:
        torch.set_rng_state(chance[0])
        for device, state in chance[1].items():
            ask(device, "set_rng_state", state)

    @contextlib.contextmanager
    def stopping_at_gradient(self) -> Iterator[None]:
        with (
            intercept(torch.Tensor, "backward", stop_at_loss),
            intercept(torch.autograd, "backward", stop_at_loss),
            intercept(torch.autograd, "grad", stop_at_loss),
            # The step may be adding up gradients over several batches.
            intercept(torch.nn.Module, "zero_grad", lambda *args, **kwargs: None),
            intercept(torch.optim.Optimizer, "zero_grad", lambda *args, **kwargs: None),
        ):
            yield

    @contextlib.contextmanager
    def differentiating(
        self, model: Any, recorded: list[dict[Any, Tensor]], watch: Callable[[], Any]
    ) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.enable_grad())
            # Torch doesn't know of a Keras weight whose path another one has.
            for parameter in {*model.parameters(), *(v.value for v in model.trainable_variables)}:
                undo.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            # Torch's own optimizers and their schedulers keep state that can't be put back.
            thread = threading.get_ident()
            hook = register_optimizer_step_pre_hook(
                lambda *args: stop_step() if threading.get_ident() == thread else None
            )
            undo.callback(hook.remove)
            yield

    def updating(self) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = torch.no_grad()
        return scope

    def read(self, variable: Any) -> Tensor:
        return self.snapshot(stored_value(variable))

    def hold(self, variable: Any) -> Tensor:
        return stored_value(variable).detach().to("cpu", copy=True)

    def is_traced(self, tensor: Tensor) -> bool:
        return bool(getattr(tensor, "is_meta", False))  # Keras infers shapes with such tensors.

    def _widened(self, tensor: Tensor) -> Array:
        return self._as_array(tensor.float())

    def _as_array(self, tensor: Tensor) -> Array:
        return np.asarray(tensor.numpy(force=True))

    def _fetch_joined(self, tensors: list[Tensor]) -> Array:
        flat = [x.detach().reshape(-1) for x in tensors]
        joined = (torch.cat(flat) if flat[1:] else flat[0]).cpu()
        return self._widened(joined) if joined.dtype == torch.bfloat16 else self._as_array(joined)

    def count_bins(self, bins: Tensor, size: int) -> Tensor:
        # Both `torch.bincount` and Keras's `segment_sum` wait for the device.
        return bins.new_zeros(size).scatter_add_(0, bins.long(), bins.new_ones(()).expand_as(bins))

    def snapshot(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone()

    def identity(self, tensor: Tensor) -> Any:
        return id(tensor), times_written(tensor)

    def draw(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if self._tracing:
            kwargs = {name: value for name, value in kwargs.items() if name != "generator"}
        return function(*args, **kwargs)

    def split_dropout(
        self, function: Function, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Any, Callable[[Tensor], Tensor]]:
        given = {**dict(zip(("input", "p", "training", "inplace"), args, strict=False)), **kwargs}
        rate = given.get("p", 0.5) if given.get("training", True) else 0
        return given["input"], rate, functools.partial(function, p=rate)


def _write_back(tensor: Tensor, values: Tensor) -> None:
    if tensor.is_sparse:
        return
    # A constant may be a view that can't be written. But to compare would wait for an accelerator.
    if not tensor.is_cpu:
        with contextlib.suppress(RuntimeError):
            tensor.data.copy_(values)
    elif not torch.equal(tensor, values):
        tensor.copy_(values)


BACKEND = Torch()
