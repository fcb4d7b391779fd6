"""Records and replaces what each statement of a row's code reads and makes."""

import contextlib
import linecache
import math
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

import keras
import numpy as np

from kerasdebug.capture.backend import Backend, dtype_of, is_dense, shape_of
from kerasdebug.capture.calls import Call, Role, Slot, Statement, StepOperation, Tensor
from kerasdebug.capture.statements.functions import is_users, users_functions
from kerasdebug.capture.statements.rewriting import rewritten, with_hook

# A long loop is given up on, since all of its tensors would be held at once.
_MAX_SLOTS = 4000
_MAX_VALUES = 1 << 27
_IN_PLACE = {"Mult": "mul", "MatMult": "matmul", "Div": "truediv"}


class StatementWatcher:
    """Watches the user's code during one call. `rewriting.py` shows how that code calls it.

    Args:
        backend: The running backend.
        call: The row, whose `statements` are filled in.
        files: The text of files that this process may be unable to find, as of a notebook's cell.
        exchange: Is given each tensor with its slot, and returns what goes on in its place.
        is_visible: Whether a tensor could leave the code that is running now.
    """

    def __init__(
        self,
        backend: Backend,
        call: Call,
        files: Mapping[str, str],
        exchange: Callable[[Slot, Tensor], Tensor],
        is_visible: Callable[[], bool],
    ) -> None:
        self._backend, self._call, self._files = backend, call, files
        self._exchange, self._is_visible = exchange, is_visible
        self._thread = threading.get_ident()
        self._codes: dict[int, tuple[CodeType, CodeType]] = {}
        self._open = [Statement("call", "", 0)]
        self._counts: Counter[str] = Counter()
        self._values = 0
        # By identity. The tensors are held, which keeps their identities unique.
        self._made: dict[Any, tuple[Slot, Tensor]] = {}
        self._read: dict[tuple[str, str, Any], tuple[Tensor, Tensor]] = {}
        self._unfed: dict[int, Any] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Lend the row's functions their rewritten code. In other threads, it reports nothing."""
        self._call.statements = self._open[:1]
        with contextlib.ExitStack() as undo:
            for function in users_functions(self._call.operation):
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = self._reporting(function.__code__)
            undo.callback(self._close)
            yield

    def begin(self, file: str, line: int) -> Statement | None:
        """Open a statement."""
        if not self._is_active:
            return None
        self._open.append(Statement(self._numbered(f"{self._open[-1].name}/{line}"), file, line))
        return self._open[-1]

    def end(self, statement: Statement | None, value: Any) -> Any:
        """Close a statement, which has made this value."""
        if statement is None:
            return value
        while self._open[-1] is not statement:  # It raised, and the code caught that.
            self._open.pop()
        value = self.make("value", value)
        self._call.statements.append(self._open.pop())
        return value

    def make(self, label: str, value: Any) -> Any:
        """Hand on a value that the open statement has computed."""
        return self._handed_on("out", label, value)

    def read(self, label: str, value: Any) -> Any:
        """Hand the open statement an operand."""
        is_weight = isinstance(value, keras.Variable) and self._is_active
        # An optimizer and a metric pass their variables around in order to write to them.
        if is_weight and not isinstance(self._call.operation, StepOperation):
            value = keras.ops.convert_to_tensor(value.value)
        return self._handed_on("in", label, value)

    def read_owner(self, label: str, value: Any) -> Any:
        """Hand it an object whose method it calls. The method may write to a list or a variable."""
        return value if isinstance(value, list | dict | keras.Variable) else self.read(label, value)

    def enter(self, name: str, value: Any) -> Any:
        """A function's argument is something that the calling statement makes."""
        return self.make(f"argument {name}", value)

    def leave(self, value: Any) -> Any:
        """A function's result is an operand of the calling statement."""
        return self._handed_on("in", "result", value)

    def in_place(self, name: str, old: Any, operand: Any) -> Any:
        """Compute `old += operand` or the like. `name` is the operator's in the syntax tree."""
        name = _IN_PLACE.get(name, name.removeprefix("Bit").lower())
        return getattr(operator, f"i{name}")(old, operand)

    def follow(self, callee: Any) -> Any:
        """Return what to call in place of something that the open statement calls."""
        if not self._is_active:
            return callee
        if isinstance(callee, keras.layers.Layer):

            def call(*args: Any, **kwargs: Any) -> Any:
                args, kwargs = self.make(f"{type(callee).__name__}'s inputs", (args, kwargs))
                return self.read(f"{type(callee).__name__}'s outputs", callee(*args, **kwargs))

            return call
        if isinstance(callee, MethodType) and is_users(callee.__func__):
            return MethodType(self.follow(callee.__func__), callee.__self__)
        if not is_users(callee):
            return callee
        code = self._reporting(callee.__code__)
        twin = FunctionType(code, callee.__globals__, None, callee.__defaults__, callee.__closure__)
        twin.__kwdefaults__ = callee.__kwdefaults__
        return twin

    @property
    def _is_active(self) -> bool:
        return bool(self._open) and threading.get_ident() == self._thread and self._is_visible()

    def _close(self) -> None:
        """Rewritten code lives on in any function that it defined, as for a custom gradient."""
        for held in (self._open, self._made, self._read, self._unfed):
            held.clear()

    def _reporting(self, code: CodeType) -> CodeType:
        if id(code) not in self._codes:
            # Code that was pickled for another process may have lost the name of its file.
            own = text_of(code.co_filename)
            files = {code.co_filename: own} if own else self._files
            new = next(filter(None, (rewritten(code, *file) for file in files.items())), None)
            pair = code, with_hook(new, self) if new else code
            self._codes |= {id(each): pair for each in pair}
        return self._codes[id(code)][1]

    def _numbered(self, name: str) -> str:
        self._counts[name] += 1
        return f"{name}#{self._counts[name]}"

    def _handed_on(self, role: Role, label: str, nest: Any) -> Any:
        if type(nest) in (list, dict) or isinstance(nest, tuple):
            keys = [*nest] if isinstance(nest, dict) else range(len(nest))
            new = {key: self._handed_on(role, f"{label}[{key}]", nest[key]) for key in keys}
            if all(new[key] is nest[key] for key in keys):
                return nest
            rebuild = getattr(nest, "_make", type(nest))  # A named tuple has its own way.
            return new if isinstance(nest, dict) else rebuild(new.values())
        if not self._is_active:
            return nest
        if not _is_watched(nest):
            self._note_unfed(role, nest, label.startswith("value"))
            return nest
        if role == "out":
            return self._tensor(role, label, nest)
        # An operand that appears twice has one slot, and so one gradient.
        key = self._open[-1].name, label, self._backend.identity(nest)
        if key not in self._read:
            self._read[key] = nest, self._tensor(role, label, nest)
        return self._read[key][1]

    def _note_unfed(self, role: Role, value: Any, is_result: bool) -> None:
        """Follow what can't be replaced, such as a NumPy array that was computed from a tensor."""
        statement = self._open[-1]
        if role == "in":
            statement.may_inherit |= id(value) in self._unfed
        elif isinstance(value, float | np.ndarray | np.generic) or keras.ops.is_tensor(value):
            reads_tensors = any(slot.role == "in" for slot in statement.dtypes)
            if is_result and (reads_tensors or statement.may_inherit):
                self._unfed[id(value)] = value

    def _tensor(self, role: Role, label: str, tensor: Tensor) -> Tensor:
        statement, identity = self._open[-1], self._backend.identity
        slot = Slot(self._numbered(f"{statement.name} {label}"), role, 0)
        self._values += math.prod(size or 1 for size in shape_of(tensor))
        if self._values > _MAX_VALUES or len(self._counts) > _MAX_SLOTS:
            raise ValueError("The layer makes too many tensors to watch its statements.")
        statement.dtypes[slot] = dtype_of(tensor)
        if role == "in" and identity(tensor) in self._made:
            statement.sources[slot] = self._made[identity(tensor)][0]
        tensor = self._exchange(slot, tensor)
        if role == "out":
            self._made[identity(tensor)] = slot, tensor
        return tensor


def text_of(file: str) -> str:
    """Return the text of a file or of a notebook's cell, or "" if it can't be read."""
    return "".join(linecache.getlines(file))


def _is_watched(value: Any) -> bool:
    if not keras.ops.is_tensor(value) or hasattr(value, "assign"):
        return False
    return is_dense(value) and dtype_of(value).startswith(("float", "bfloat", "int", "bool"))
