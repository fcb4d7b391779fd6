"""Only kerasdebug/internals uses what another library keeps private."""

import ast
import functools
import re
from pathlib import Path

import keras
import pytest

ROOT = Path(__file__).parents[2]
# Python documents these, in spite of the underscore: named tuples, and os._exit.
DOCUMENTED = {"_replace", "_asdict", "_fields", "_make", "_exit"}
# Public settings end in these, as `kernel_initializer` does.
ENDINGS_OF_SETTINGS = {"_initializer", "_regularizer", "_constraint"}
PRIVATE_NAME = re.compile(r"_[a-zA-Z]\w*")
# Code that walks up the stack depends on other libraries' local variables.
STACK_WALKS = {"currentframe", "walk_stack", "f_back", "f_locals"}
PRIVATE_MODULE = re.compile(r"(tensorflow\.python|keras\.src|(?!kerasdebug)[\w.]+\._[a-z])")


@functools.cache
def attributes_of_keras():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    owners = (model, model.layers[0], model.weights[0], model.optimizer, model.inputs[0])
    return {name for owner in owners for name in dir(owner)} - ENDINGS_OF_SETTINGS


def is_own_object(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def private_uses(source):
    """Return the private names that a module uses and doesn't define itself."""
    defined, used, modules = set(DOCUMENTED), set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.AnnAssign):
            defined.add(ast.unparse(node.target))
        elif isinstance(node, ast.Attribute):
            (defined if is_own_object(node.value) else used).add(node.attr)
        elif isinstance(node, ast.Constant) and node.value in attributes_of_keras():
            used.add(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", "intercept")):
            used |= {str(x.value) for x in node.args[1:2] if isinstance(x, ast.Constant)}
        elif isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            modules |= {start + alias.name for alias in node.names}
    attributes = filter(PRIVATE_NAME.fullmatch, used - defined)
    return sorted([*attributes, *(used & STACK_WALKS), *filter(PRIVATE_MODULE.match, modules)])


@pytest.mark.parametrize(
    "source",
    [
        "layer._flatten_layers()",
        "getattr(tensor, '_keras_mask', None)",
        "borrow([(layer, {'_dtype_policy': policy})])",
        "from tensorflow.python.eager import context",
        "import jax._src.core",
        "inspect.currentframe()",
    ],
)
def test_a_private_use_is_found(source):
    assert len(private_uses(source)) == 1


def test_private_attributes_are_used_in_internals_alone():
    paths = [*(ROOT / "kerasdebug").rglob("*.py"), *(ROOT / "tb_plugin").glob("tensor*/*.py")]
    found = {
        path.relative_to(ROOT).as_posix(): uses
        for path in paths
        if path.parent.name != "internals" and (uses := private_uses(path.read_text("utf-8")))
    }
    assert found == {}
