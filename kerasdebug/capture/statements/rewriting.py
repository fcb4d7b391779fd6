"""Compiles a function again, so that its statements report what they read and what they make.

With `hook` for a `StatementWatcher`,

    def call(self, x):
        y = helper(x) * self.scale
        return y

becomes

    def call(self, x):
        x = hook.enter("x", x)
        y = hook.end(hook.begin(file, 2), hook.follow(helper)(hook.read("x", x)) * hook.read(...))
        return hook.leave(y)

A trace function could not do this: it sees neither a returned value in time to replace it, nor
what goes into a list or an attribute. It would also displace a debugger's.
"""

import ast
import copy
import functools
import inspect
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

_HOOK = "<the hook>"  # Stands in the compiled constants until `with_hook` replaces it.
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@functools.lru_cache(maxsize=64)
def rewritten(code: CodeType, file: str, source: str) -> CodeType | None:
    """Return a function's new code, or None if the text of its file doesn't tell what it was."""
    if code.co_flags & _SUSPENDS:
        return None
    # Python has already warned about this file once.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            tree = ast.parse(source)
        except SyntaxError:
            return None
        nodes: list[Any] = [node for node in ast.walk(tree) if _defines(node, code)]
        # The file may have been edited since it was imported.
        if len(nodes) != 1 or _outline(_compiled(tree, file, code)) != _outline(code):
            return None
        _StatementRewriter(file).rewrite(nodes[0])
        return _compiled(ast.fix_missing_locations(tree), file, code)


def with_hook(code: CodeType, hook: Any) -> CodeType:
    """Return rewritten code that reports to `hook`."""

    def filled(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return with_hook(constant, hook)
        return hook if isinstance(constant, str) and constant == _HOOK else constant

    return code.replace(co_consts=tuple(map(filled, code.co_consts)))


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        return ("<lambda>", node.lineno) == (code.co_name, code.co_firstlineno)
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        return False
    return min([node.lineno, *(x.lineno for x in node.decorator_list)]) == code.co_firstlineno


def _compiled(tree: ast.Module, file: str, like: CodeType) -> CodeType:
    """The whole file is compiled, but not run, so that closures and `super()` stay as they are."""

    def inside(code: CodeType) -> Iterator[CodeType]:
        for each in (x for x in code.co_consts if isinstance(x, CodeType)):
            yield from (each, *inside(each))

    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # For a notebook's cell.
    found = inside(compile(tree, file, "exec", flags, dont_inherit=True))
    place = like.co_name, like.co_firstlineno
    return next((x for x in found if (x.co_name, x.co_firstlineno) == place), like)


def _outline(code: CodeType) -> tuple[Any, ...]:
    """Not the bytecode itself, which differs where a notebook compiles a cell in parts."""
    numbers = [x for x in code.co_consts if isinstance(x, int | float)]
    lines = {line for _, _, line in code.co_lines() if line}
    return code.co_names, code.co_varnames, code.co_freevars, numbers, lines


def _hook(method: str, *arguments: ast.expr | str | int) -> ast.expr:
    given = [x if isinstance(x, ast.expr) else ast.Constant(x) for x in arguments]
    return ast.Call(ast.Attribute(ast.Constant(_HOOK), method, ast.Load()), given, [])


def _is_lookup(node: ast.AST) -> bool:
    """Whether an expression only fetches a value, as `x`, `self.kernel` and `parts[0]` do."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice | ast.Tuple):
        return False
    if isinstance(node, ast.Attribute | ast.Subscript):
        return _is_lookup(node.value)
    return isinstance(node, ast.Name)


class _ExpressionRewriter(ast.NodeTransformer):
    """Rewrites one expression."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Lambda):  # A library calls it, perhaps inside a compiled loop.
            return node
        if not _is_lookup(node):
            return super().visit(node)
        assert isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
        return _hook("read", ast.unparse(node), node) if isinstance(node.ctx, ast.Load) else node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        function = node.func
        if isinstance(function, ast.Attribute) and _is_lookup(function.value):
            function.value = _hook("read_owner", ast.unparse(function.value), function.value)
        elif not _is_lookup(function):
            function = self.visit(function)
        node.func = _hook("follow", function)
        node.args = [*map(self.visit, node.args)]
        node.keywords = [*map(self.visit, node.keywords)]
        return node


class _StatementRewriter(ast.NodeTransformer):
    """Rewrites the statements of one function, but not of those that it defines."""

    def __init__(self, file: str) -> None:
        self._file = file

    def rewrite(self, function: ast.FunctionDef | ast.Lambda) -> None:
        if isinstance(function, ast.Lambda):
            function.body = _hook("leave", self._watched(function.lineno, function.body))
            return
        self.generic_visit(function)
        names = [x.arg for x in ast.iter_child_nodes(function.args) if isinstance(x, ast.arg)]
        function.body[:0] = [
            ast.Assign([ast.Name(x, ast.Store())], _hook("enter", x, ast.Name(x, ast.Load())))
            for x in names
        ]

    def visit(self, node: ast.AST) -> Any:
        is_skipped = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        return node if is_skipped or isinstance(node, ast.expr) else super().visit(node)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> ast.stmt:
        if node.value:
            node.value = self._watched(node.lineno, node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return self.visit_Assign(node)

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        if node.value:
            node.value = _hook("leave", self._watched(node.lineno, node.value))
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        old = copy.deepcopy(node.target)
        old.ctx = ast.Load()
        operands = (_ExpressionRewriter().visit(x) for x in (old, node.value))
        new = _hook("in_place", type(node.op).__name__, *operands)
        value = _hook("end", _hook("begin", self._file, node.lineno), new)
        return ast.copy_location(ast.Assign([node.target], value), node)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        """What a call such as `parts.append(...)` or `add_loss(...)` makes is its arguments."""
        if isinstance(call := node.value, ast.Call):
            node.value = self._watched(node.lineno, call)
            call.args = [
                x if isinstance(x, ast.Starred) else _hook("make", f"argument {at}", x)
                for at, x in enumerate(call.args)
            ]
        return node

    def _watched(self, line: int, value: ast.expr) -> ast.expr:
        if _is_lookup(value):  # It computes nothing.
            return value
        return _hook("end", _hook("begin", self._file, line), _ExpressionRewriter().visit(value))
