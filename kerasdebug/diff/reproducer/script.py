"""Writes the text of a reproducer."""

import io
import re
import textwrap
from dataclasses import dataclass

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.reproducer.case import Data, FaultCase, RandomArray, ScriptSide
from kerasdebug.text import printable

AGREE, DIFFER = "The two sides agree.", "The two sides differ."
DATA_SUFFIX = ".npz"  # Added to the script's whole name, so that no file of the user's has it.
INLINE_VALUES = 100

_WIDTH = 100
# By the name that a script uses: the statement that imports it.
_MODULES = {
    "os": "import os",
    "sys": "import sys",
    "multiprocessing": "import multiprocessing",
    "keras": "import keras",
    "np": "import numpy as np",
    "tf": "import tensorflow as tf",
    "jax": "import jax",
    "torch": "import torch",
    "ai_edge_litert": "import ai_edge_litert.interpreter",
    "onnxruntime": "import onnxruntime",
    "tf2onnx": "import tf2onnx",
}
_BACKEND_MODULES = {"tensorflow": "tf", "jax": "jax", "torch": "torch"}
_COMPILED = {
    ("tensorflow", "graph"): "tf.function({})",
    ("tensorflow", "xla"): "tf.function({}, jit_compile=True)",
    ("jax", "xla"): "jax.jit({})",
    ("torch", "compiled"): "torch.compile({})",
}
_GRADIENTS = {
    "tensorflow": """\
def tape_gradient(function, x, *others):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x, *others)
    return tf.convert_to_tensor(tape.gradient(y, x, unconnected_gradients="zero"))""",
    "torch": """\
def autograd_gradient(function, x, *others):
    y = function(x.requires_grad_(), *others)
    return torch.autograd.grad(y, x, materialize_grads=True)[0] if y.requires_grad else 0 * x""",
}
_LITERT = """\
function = tf.function({}).get_concrete_function(*inputs)
converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
{}runtime = ai_edge_litert.interpreter.Interpreter(model_content=converter.convert())
runtime.allocate_tensors()
for port, values in zip(runtime.get_input_details(), inputs):
    runtime.set_tensor(port["index"], values)
runtime.invoke()
return runtime.get_tensor(runtime.get_output_details()[0]["index"])"""
_OPTIMIZED = "converter.optimizations = [tf.lite.Optimize.DEFAULT]\n"
_LITERT_OPTIONS = {
    "litert": "",
    "litert:dynamic": _OPTIMIZED,
    "litert:float16": f"{_OPTIMIZED}converter.target_spec.supported_types = [tf.float16]\n",
    "litert:int8": f"{_OPTIMIZED}converter.representative_dataset = lambda: [inputs]\n",
}
_ONNX = """\
specs = [tf.TensorSpec(x.shape, x.dtype, f"input{{at}}") for at, x in enumerate(inputs)]
model, _ = tf2onnx.convert.from_function(tf.function({}), specs)
session = onnxruntime.InferenceSession(model.SerializeToString())
return session.run(None, {{spec.name: x for spec, x in zip(specs, inputs)}})[0]"""

EXECUTIONS = frozenset({"eager", *(word for _, word in _COMPILED), *_LITERT_OPTIONS, "onnx"})


@dataclass(frozen=True)
class Script:
    """A reproducer's text, and the .npz file with any arrays that are too large to write out."""

    text: str
    data: bytes | None


def write_script(case: FaultCase, status: str = "") -> Script:
    """Return the script of a case. `status` is a sentence on whether it has been run."""
    stored: dict[str, Array] = {}
    numbered = enumerate(case.arrays.items())
    arrays = [f"{name} = {_written(name, x, seed, stored)}" for seed, (name, x) in numbered]
    if stored:
        arrays.insert(0, f'data = np.load(__file__ + "{DATA_SUFFIX}")')
    arrays.append(f"inputs = [{', '.join(case.inputs)}]")
    live = [side for side in case.sides if side.execution != "recorded"]
    backends = list(dict.fromkeys(side.backend for side in live))
    blocks = [
        *case.definitions,
        "\n".join(map(_wrapped, arrays)),
        _function("make(dtype)", case.code),
        *(_GRADIENTS[x] for x in backends if case.is_gradient and x in _GRADIENTS),
        _function("reference()", _running(case.sides[0], case.is_gradient)),
        _function("target()", _running(case.sides[1], case.is_gradient)),
        _main(case, backends),
    ]
    text = "\n\n".join([_opening(case, status, backends, "\n".join(blocks)), *blocks]) + "\n"
    return Script(text, _as_npz(stored) if stored else None)


def _opening(case: FaultCase, status: str, backends: list[str], rest: str) -> str:
    # The docstring comes first, since a comment in the first two lines can declare an encoding.
    lines = [f'"""Exits with 1 while the two sides differ. {status}'.rstrip() + '"""']
    lines += textwrap.wrap(
        printable(case.title), _WIDTH, initial_indent="# ", subsequent_indent="# "
    )
    chosen = f'"{backends[0]}"'
    if len(backends) > 1:
        chosen += f' if __name__ == "__main__" else "{backends[1]}"'
    lines += ["import os", f'os.environ["KERAS_BACKEND"] = {chosen}']
    if "onnxruntime." in rest:
        lines.append('os.environ["ORT_DISABLE_TELEMETRY"] = "1"')
    used = [line for name, line in _MODULES.items() if re.search(rf"(?<![\w.]){name}\.\w", rest)]
    return "\n".join(dict.fromkeys([*lines, *used, *sorted(case.imports)]))


def _running(side: ScriptSide, is_gradient: bool) -> str:
    """Return the body of the function that gives one side's values."""
    function = f'make("{side.dtype}")'
    if side.execution == "recorded":
        return "return recorded"
    if side.execution in _LITERT_OPTIONS:
        return _LITERT.format(function, _LITERT_OPTIONS[side.execution])
    if side.execution == "onnx":
        return _ONNX.format(function)
    compiled = _COMPILED.get((side.backend, side.execution), "{}").format
    given = "*map(keras.ops.convert_to_tensor, inputs)"
    if not is_gradient:
        result = f"{compiled(function)}({given})"
    elif side.backend == "jax":
        result = f"{compiled(f'jax.grad({function})')}({given})"
    elif side.backend == "torch":
        result = f"autograd_gradient({compiled(function)}, {given})"
    else:
        result = f"{compiled('tape_gradient')}({function}, {given})"
    body = f"return keras.ops.convert_to_numpy({result})"
    return f'with keras.device("{side.device}"):\n    {body}' if side.device else body


def _main(case: FaultCase, backends: list[str]) -> str:
    modules = ["keras", *(_BACKEND_MODULES[x] for x in backends)]
    runtime = case.sides[1].execution.partition(":")[0]
    modules += {"litert": ["ai_edge_litert"], "onnx": ["onnxruntime"]}.get(runtime, [])
    lines = ["print(" + ", ".join(f'"{x}", {x}.__version__' for x in modules) + ")"]
    found, channel = "target()", "" if case.channel is None else f"[..., {case.channel}]"
    if len(backends) > 1:
        lines.append('with multiprocessing.get_context("spawn").Pool(1) as other_backend:')
        found = "other_backend.apply(target)"
    indent = "    " * (len(backends) > 1)
    lines += [
        f"{indent}expected, found = np.float64(reference()){channel}, np.float64({found}){channel}",
        r'print(f"reference:\n{expected}\ntarget:\n{found}")',
        "agree = expected.shape == found.shape and "
        f"np.allclose(found, expected, 0, {case.tolerance:.2g}, equal_nan=True)",
        f'print("{AGREE}" if agree else "{DIFFER}")',
        "sys.exit(0 if agree else 1)",
    ]
    return 'if __name__ == "__main__":\n' + textwrap.indent("\n".join(lines), "    ")


def _function(signature: str, body: str) -> str:
    return f"def {signature}:\n{textwrap.indent(body, '    ')}"


def _written(name: str, values: Data, seed: int, stored: dict[str, Array]) -> str:
    """Return an expression for an array. One that is too large for that is added to `stored`."""
    if isinstance(values, RandomArray):
        normal = f"normal({values.mean:.3g}, {values.spread:.3g}, {values.shape})"
        return f'np.random.RandomState({seed}).{normal}.astype("float32")'
    dtype = f'"{values.dtype.name}"'
    if is_uniform(values):
        return f"np.full({values.shape}, {_listed(values.flat[0])}, {dtype})"
    if 0 < values.size <= INLINE_VALUES:
        return f"np.array({_listed(values)}, {dtype})"
    stored[name] = values
    return f'data["{name}"]'


def is_uniform(values: Array) -> bool:
    """Return whether there are several values, all equal."""
    return values.size > 1 and bool((values == values.flat[0]).all())


def _listed(values: Array) -> str:
    if values.ndim:
        return f"[{', '.join(map(_listed, values))}]"
    # NumPy writes the fewest digits that give the same number in its dtype.
    return re.sub(r"nan|inf", r"np.\g<0>", str(values[()]))


def _wrapped(line: str) -> str:
    return textwrap.fill(line, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def _as_npz(arrays: dict[str, Array]) -> bytes:
    file = io.BytesIO()
    np.savez(file, **arrays)  # type: ignore[arg-type]
    return file.getvalue()
