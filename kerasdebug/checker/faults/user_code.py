"""Writes Keras objects as Python expressions, with the source of any code of the user's own."""

import ast
import dis
import inspect
import linecache
import math
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import keras
import numpy as np

from kerasdebug.capture.subject import is_keras_code
from kerasdebug.targets.settings import IDLE_ENDINGS, config_of

_KERAS_MODULES = (
    *("layers", "losses", "metrics", "optimizers", "optimizers.schedules", "regularizers"),
    *("constraints", "initializers", "activations", "ops", "ops.image", "random"),
)
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_LIBRARIES = {"keras", "tensorflow", "jax", "torch", "numpy", *sys.stdlib_module_names}
_MOST_VALUES = 1000


class Unwritable(Exception):
    """A fault can't be written as a script. The message says why, as a clause."""


class ScriptSource:
    """Writes expressions, and collects what a script must define or import for them to work.

    Attributes:
        definitions: Statements by the name that they define, each after those that it needs.
        imports: Import statements.
    """

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}
        self.imports: set[str] = set()
        self._seen: dict[str, Any] = {}

    def expression(self, value: Any) -> str:
        """Return an expression that gives an equal value, or a new object with its settings."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return re.sub("[a-z]+", r"np.\g<0>", repr(value))
        if value is None or value is ... or isinstance(value, int | float | str | bytes | slice):
            return repr(value)
        if isinstance(value, np.ndarray) or keras.ops.is_tensor(value):
            array = keras.ops.convert_to_numpy(value)
            if array.size > _MOST_VALUES:
                raise Unwritable(f"it needs a constant of {array.size:,} values")
            return f'np.array({self.expression(array.tolist())}, "{array.dtype.name}")'
        if isinstance(value, dict):
            return self._serialized(value) or self._dict(value)
        if isinstance(value, list | tuple):
            items = ", ".join(map(self.expression, value))
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        if inspect.isclass(value) or inspect.isroutine(value) or hasattr(value, "__wrapped__"):
            return self._name_of(value)
        return f"{self._name_of(type(value))}({', '.join(self.arguments_of(value))})"

    def arguments_of(self, owner: Any) -> list[str]:
        """Return the keyword arguments that make an object, less those that change nothing."""
        kind, config = type(owner), config_of(owner)
        if not is_keras_code(kind):  # Its config may be missing, or incomplete.
            parameters = inspect.signature(kind.__init__).parameters.values()
            names = (x.name for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL))
            config = {x: getattr(owner, x) for x in names if x in vars(owner)} | config
        for key, value in config.items():
            held = getattr(owner, key, getattr(owner, f"_{key}", None))
            # A config has only the name of a function, and only the class name of an object.
            if isinstance(value, dict | str) and callable(held) and not _is_named(held, value):
                config[key] = held
        return self._keywords(kind, config)

    def later_settings(self, owner: Any) -> list[str]:
        """Return assignments for a custom object's attributes that are not as its config says."""
        config = {} if is_keras_code(type(owner)) else config_of(owner)
        held = ((key, x) for key, x in vars(owner).items() if isinstance(x, int | float | str))
        changed = ((key, x) for key, x in held if key in config and config[key] != x)
        return [f"{key} = {self.expression(x)}" for key, x in changed]

    def _keywords(self, kind: type, config: dict[str, Any]) -> list[str]:
        defaults: dict[str, Any] = {"trainable": True, "data_format": "channels_last"}
        constructors = [vars(x)["__init__"] for x in kind.__mro__[:-1] if "__init__" in vars(x)]
        for parameter in (
            p for x in constructors for p in inspect.signature(x).parameters.values()
        ):
            defaults.setdefault(parameter.name, parameter.default)
        found = []
        for key, value in config.items():
            default = defaults.get(key, inspect.Parameter.empty)
            is_required = key in defaults and default is inspect.Parameter.empty
            is_default = repr(value) == repr(default) or (key, value) == ("activation", "linear")
            if is_required or not (is_default or _is_idle(kind, key)):
                found.append(f"{key}={self.expression(value)}")
        return found

    def _dict(self, value: dict[Any, Any]) -> str:
        pairs = (f"{self.expression(key)}: {self.expression(x)}" for key, x in value.items())
        return f"{{{', '.join(pairs)}}}"

    def _serialized(self, value: dict[Any, Any]) -> str | None:
        """Return the expression for an object that is known only by its config."""
        if not {"class_name", "config"} <= value.keys():
            return None
        kind = getattr(sys.modules.get(value.get("module") or ""), value["class_name"], None)
        kind = kind or keras.saving.get_registered_object(value.get("registered_name"))
        if kind is None:
            raise Unwritable(f"its config names {value['class_name']}, which can't be found")
        return f"{self._name_of(kind)}({', '.join(self._keywords(kind, value['config']))})"

    def _name_of(self, code: Any) -> str:
        """Return the name under which a script has a class or a function."""
        name = code.__name__
        for module in _KERAS_MODULES:
            # On torch, Keras swaps a stock optimizer's class for a subclass of the same name.
            public = getattr(sys.modules.get(f"keras.{module}"), name, None)
            if public is code or (is_keras_code(code) and public in getattr(code, "__mro__", ())):
                return f"keras.{module}.{name}"
        if getattr(keras, name, None) is code:
            return f"keras.{name}"
        if name == "<lambda>":
            self._define_globals_of(code)
            return _lambda_source(code)
        self._define(name, code)
        return str(name)

    def _define(self, name: str, value: Any) -> None:
        if name in self._seen:
            if self._seen[name] is not value and repr(self._seen[name]) != repr(value):
                raise Unwritable(f"its code uses the name {name} for two things")
            return
        self._seen[name] = value
        is_code = callable(value) and getattr(value, "__name__", "<")[0] != "<"
        if isinstance(value, ModuleType):
            self.imports.add(_module_import(name, value))
        elif not is_code:
            self.definitions[name] = f"{name} = {self.expression(value)}"
        elif is_keras_code(value):
            self.definitions[name] = f"{name} = {self._public_name(value)}"
        elif _is_importable(value):
            alias = "" if name == value.__name__ else f" as {name}"
            self.imports.add(f"from {value.__module__} import {value.__name__}{alias}")
        elif name != value.__name__:
            self.definitions[name] = f"{name} = {self._name_of(value)}"
        else:
            self.definitions[name] = self._source_of(value)

    def _public_name(self, code: Any) -> str:
        if (name := self._name_of(code)).startswith("keras."):
            return name
        raise Unwritable(f"it needs {name}, which is no public part of Keras")

    def _source_of(self, code: Any) -> str:
        functions = [*_functions_in(code)]
        source = textwrap.dedent(_source_text(code, functions)).rstrip()
        for function in functions:
            self._define_globals_of(function)
        # Base classes, decorators and defaults are looked up outside of any function.
        outside = functions[0].__globals__ if functions else vars(sys.modules[code.__module__])
        outside = {x.__name__: x for x in getattr(code, "__bases__", ())} | outside
        for name in _names_outside_functions(ast.parse(source)):
            if name in outside and name != code.__name__:
                self._define(name, outside[name])
        return source

    def _define_globals_of(self, function: Any) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        used = {name: cell.cell_contents for name, cell in cells if name != "__class__"}
        names = _global_names(function.__code__)
        used |= {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, value in used.items():
            self._define(name, value)


def _is_idle(kind: type, key: str) -> bool:
    """Whether an argument can't change the result. One of the user's own may mean anything."""
    if is_keras_code(kind):
        return key.endswith(IDLE_ENDINGS)
    return hasattr(kind, "get_config") and key in ("name", "dtype")


def _is_named(function: Any, name: Any) -> bool:
    """Whether Keras finds a function of its own by this name."""
    return is_keras_code(function) and isinstance(name, str)


def _is_installed(module: Any) -> bool:
    """Whether a module comes with Python or with a package, so that a script can import it."""
    package = getattr(module, "__name__", "__main__").partition(".")[0]
    folders = Path(getattr(module, "__file__", None) or "").parts
    # A script that is run with `python -m` may lie among the packages too.
    return package in _LIBRARIES or (package != "__main__" and bool(_PACKAGE_FOLDERS & {*folders}))


def _is_importable(code: Any) -> bool:
    module = sys.modules.get(getattr(code, "__module__", None) or "")
    return _is_installed(module) and getattr(module, code.__name__, None) is code


def _module_import(name: str, module: ModuleType) -> str:
    if not _is_installed(module):
        raise Unwritable(f"its code uses the module {module.__name__}, which is not installed")
    # These two put their public modules together from private ones.
    path = re.sub(
        r"^keras\.api\b|^tensorflow\._api\.v2", lambda x: x[0].split(".")[0], module.__name__
    )
    package, _, last = path.rpartition(".")
    alias = "" if name == last else f" as {name}"
    return f"from {package} import {last}{alias}" if package else f"import {last}{alias}"


def _functions_in(code: Any) -> Iterator[Any]:
    """Yield a function, or the methods that a class defines, without their decorators."""
    for member in vars(code).values() if inspect.isclass(code) else [code]:
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        function = inspect.unwrap(member) if callable(member) else None
        # The methods that a dataclass is given come from no file.
        if inspect.isfunction(function) and linecache.getlines(function.__code__.co_filename):
            yield function


def _source_text(code: Any, functions: list[Any]) -> str:
    try:
        if not (inspect.isclass(code) and functions):
            return inspect.getsource(code)
        # `inspect` can't find a notebook's class, and mixes up those that share a name.
        lines, start = inspect.findsource(functions[0])
    except (OSError, TypeError) as error:
        raise Unwritable(f"the source of {code.__name__} can't be read") from error
    for node in ast.walk(ast.parse("".join(lines))):
        if isinstance(node, ast.ClassDef) and node.name == code.__name__:
            first = min([node.lineno, *(x.lineno for x in node.decorator_list)])
            if first <= start + 1 <= (node.end_lineno or 0):
                return "".join(lines[first - 1 : node.end_lineno])
    raise Unwritable(f"the source of {code.__name__} can't be found in its file")


def _lambda_source(function: Any) -> str:
    code = function.__code__
    try:
        lines, _ = inspect.findsource(function)
    except OSError as error:
        raise Unwritable("the source of its lambda can't be read") from error
    nodes = (x for x in ast.walk(ast.parse("".join(lines))) if isinstance(x, ast.Lambda))
    texts = [ast.unparse(x) for x in nodes if x.lineno == code.co_firstlineno]
    if len(texts) > 1:
        texts = [
            x for x in texts if _contents(compile(x, "", "eval").co_consts[0]) == _contents(code)
        ]
    if len(set(texts)) != 1:
        raise Unwritable("its lambda can't be told from the others on its line")
    return texts[0]


def _contents(code: CodeType) -> tuple[set[str], list[Any]]:
    constants = [x for x in code.co_consts if not isinstance(x, CodeType)]
    return {*code.co_names, *code.co_freevars, *code.co_varnames}, constants


def _global_names(code: CodeType) -> list[str]:
    own = [x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"]
    inner = (name for x in code.co_consts if isinstance(x, CodeType) for name in _global_names(x))
    return [*own, *inner]


def _names_outside_functions(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id
    inside = node.body if isinstance(node, ast.FunctionDef) else []
    for child in ast.iter_child_nodes(node):
        if child not in inside:
            yield from _names_outside_functions(child)
