"""A case as arrays in a log. A log may come from anyone, so it holds only calls of stock layers."""

import ast
import json
import math
import re
from collections.abc import Callable
from dataclasses import asdict

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.reproducer.case import FaultCase, ScriptSide
from kerasdebug.diff.reproducer.script import EXECUTIONS
from kerasdebug.diff.reproducer.shrinking import cut, with_arrays

_DESCRIPTION = "case"
_MAX_CODE = 100_000  # Characters.
_ARRAY = r"(x|mask|weight|upstream)[0-9]{0,4}"
_NAME = re.compile(
    rf"""
    {_ARRAY} | dtype | function | outputs
    | layer (\.(build_from_config|set_weights|finalize_state|weights|compute_dtype))?
    | np\.(nan|inf)
    | keras\.(Sequential|StatelessScope|config\.set_dtype_policy|tree\.flatten|ops\.[a-z0-9_.]+)
    # The layers that are left out can load code or files.
    | keras\.layers\.(?!Jax|Flax|Torch|TFSM|\w*Lookup|Text)[A-Z]\w*
    """,
    re.VERBOSE | re.ASCII,
)
_PLAIN_NODES = (
    *(ast.Module, ast.Expr, ast.Assign, ast.Return, ast.With, ast.withitem, ast.FunctionDef),
    *(ast.Lambda, ast.arguments, ast.arg, ast.Call, ast.keyword, ast.Subscript, ast.Constant),
    *(ast.List, ast.Tuple, ast.Dict, ast.BinOp, ast.UnaryOp, ast.Add, ast.Mult, ast.USub),
    *(ast.Load, ast.Store),
)
_SIDE = re.compile(r"(tensorflow|jax|torch) \S+ (mixed_)?b?float(16|32|64) ([a-z]+:[0-9]+)?")


def as_stored(case: FaultCase) -> dict[str, Array] | None:
    """Return the arrays to store, or None for a case that `from_stored` would refuse."""
    if (at := case.example) is not None:
        examples = next(iter(case.inputs.values())).shape[0]
        case = with_arrays(case, cut(case, 0, examples, slice(at, at + 1)))
    fields = {
        **{key: getattr(case, key) for key in ("title", "code", "tolerance", "channel")},
        "is_gradient": case.is_gradient,
        "inputs": [*case.inputs],
        "constants": [*case.constants],
        "sides": [*map(asdict, case.sides)],
    }
    arrays = {name: np.asarray(values) for name, values in case.arrays.items()}
    arrays[_DESCRIPTION] = np.frombuffer(json.dumps(fields).encode(), np.uint8)
    try:
        from_stored(arrays.__getitem__)
    except ValueError:
        return None
    return None if case.definitions else arrays


def from_stored(read: Callable[[str], Array]) -> FaultCase:
    """Return the case whose arrays `read` gives by name. Raises if it could do anything else."""
    fields = json.loads(read(_DESCRIPTION).tobytes())
    reference, target = (ScriptSide(**side) for side in fields["sides"])
    for side in (reference, target):
        words = f"{side.backend} {side.execution} {side.dtype} {side.device}"
        _require(side.execution in EXECUTIONS and bool(_SIDE.fullmatch(words)), words)

    def arrays(key: str) -> dict[str, Array]:
        found = {}
        for name in fields[key]:
            _require(bool(re.fullmatch(_ARRAY, name)), name)
            found[name] = read(name)
            _require(found[name].dtype.kind in "biuf", f"{name} of dtype {found[name].dtype}")
        return found

    tolerance, channel = float(fields["tolerance"]), fields["channel"]
    _require(math.isfinite(tolerance), f"a tolerance of {tolerance}")
    return FaultCase(
        title=str(fields["title"])[:1000],
        code=_stock_code(fields["code"]),
        inputs=arrays("inputs"),
        constants=arrays("constants"),
        sides=(reference, target),
        tolerance=tolerance,
        is_gradient=bool(fields["is_gradient"]),
        channel=None if channel is None else int(channel),
        is_from_log=True,
    )


def _stock_code(code: str) -> str:
    """Return the code written out anew, once it is known to do nothing but call stock layers."""
    _require(len(code) <= _MAX_CODE, "code of this length")
    pending: list[ast.AST] = [tree := ast.parse(code)]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name | ast.Attribute):
            name = ast.unparse(node)
            _require(bool(_NAME.fullmatch(name)) and "._" not in name, name)
            continue
        _require(isinstance(node, _PLAIN_NODES), type(node).__name__)
        if isinstance(node, ast.FunctionDef):
            _require(node.name == "function", node.name)
        if isinstance(node, ast.Dict):  # Keras would import what a serialized object names.
            keys = [key.value if isinstance(key, ast.Constant) else None for key in node.keys]
            _require(not {None, "class_name", "module"} & {*keys}, "a serialized object")
        pending += ast.iter_child_nodes(node)
    return "\n".join(filter(None, ast.unparse(tree).splitlines()))


def _require(is_allowed: bool, what: str) -> None:
    if not is_allowed:
        raise ValueError(f"a stored reproducer may not hold {what!r:.60}")
