"""Compiling a function again: to record what it reads and calls, or to go on from a boundary.

    image = load(self.paths[i]) * SCALE

is recorded as

    image = hook.callee(hook.outer(load, "load"))(
        hook.items(hook.attributes(self).paths)[i]
    ) * hook.used(hook.outer(SCALE, "SCALE"))

An object from outside the call is followed through attributes, items, plain assignments and calls.
Any other use of it goes through `used`, which reads its whole content. So the names that cannot
hold such an object need no hook, and loops over the function's own values run at full speed.
"""

import ast
import builtins
import functools
import inspect
import types
from typing import Any

from stoker.objects.references import global_names, nested_code
from stoker.planning.caching.boundaries import ARGUMENT, CALLEE, Boundaries, Boundary
from stoker.planning.calls import rewriting
from stoker.planning.calls.rewriting import hook_call
from stoker.planning.calls.single_use import only_converted
from stoker.planning.reading import FunctionNode, is_read

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# These can read their caller's variables, as pandas' `query("id == @index")` does.
_FRAME_READERS = {
    *("locals", "vars", "globals", "dir", "eval", "exec", "_getframe", "currentframe"),
    *("query", "evaluate"),
}
# Calls that are pure for any value that a recording can hold, and are common in long loops.
_PURE_BUILTINS = {"abs", "bool", "enumerate", "float", "int", "ord", "range", "round", "str", "zip"}
_PURE_METHODS = {"append", "endswith", "extend", "lower", "split", "startswith", "strip"}


class Instrumented:
    """The recording code of one function, its boundaries, and the code that goes on from each."""

    def __init__(self, function: types.FunctionType, hook: type) -> None:
        """Raises `ValueError` if the function cannot be compiled again."""
        self._hook = hook
        # Only its code is compiled, so its closure and its defaults are not kept alive.
        self._definition = rewriting.definition_of(function)
        self._code = code = function.__code__
        self._shadowed = vars(builtins).keys() & function.__globals__.keys()
        self.boundaries: list[Boundary] = []
        self.recording = self._compile(self._record)
        self._resuming: dict[tuple[int, bool], types.CodeType] = {}
        self.inner_codes = set(nested_code(code)) | set(nested_code(self.recording))

    def resuming(self, number: int, *, dispatches: bool) -> types.CodeType:
        """Returns code that takes the live variables from the hook, and goes on from a boundary.

        With `dispatches`, it hands its calls to the hook, as any rewritten function does.
        """
        if (key := (number, dispatches)) not in self._resuming:
            self._resuming[key] = self._compile(functools.partial(self._resume, *key))
        return self._resuming[key]

    def _compile(self, change: Any) -> types.CodeType:
        code = self._definition and rewriting.recompiled(self._definition, change, self._hook)
        if not code:
            raise ValueError("it has no source")
        return code

    def _record(self, node: FunctionNode) -> None:
        openings = only_converted(node, self._code)
        marks = None
        if isinstance(node, ast.FunctionDef) and self._can_resume(node):
            marks = Boundaries(node, self._code)
            self.boundaries = marks.listed()
        instrumenter = _Instrumenter(node, self._code, self._shadowed, openings, marks)
        if isinstance(node, ast.Lambda):
            node.body = instrumenter.visit(node.body)
        else:
            node.body = instrumenter.block(node.body)

    def _resume(self, number: int, dispatches: bool, node: ast.FunctionDef) -> None:
        openings = only_converted(node, self._code)
        prologue: list[ast.stmt] = []
        for name in sorted(self.boundaries[number].live):
            value = hook_call("restored", ast.Constant(name))
            assignment = ast.Assign([ast.Name(name, ast.Store())], value)
            prologue.append(ast.If(hook_call("has_restored", ast.Constant(name)), [assignment], []))
        Boundaries(node, self._code).cut_at(number)
        if dispatches:
            rewriting.hand_calls_to_hook(node, openings)
        node.body[:0] = prologue

    def _can_resume(self, node: ast.FunctionDef) -> bool:
        names = [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
        declares = any(isinstance(each, ast.Global | ast.Nonlocal) for each in ast.walk(node))
        return not declares and not any(name.startswith("__") for name in names)


_known: dict[tuple[types.CodeType, str], Instrumented | None] = {}


def instrumented(function: Any, hook: type) -> Instrumented | None:
    """Returns None for anything but a plain Python function whose source is read."""
    if type(function) is not types.FunctionType:
        return None
    code = function.__code__
    if (key := (code, code.co_filename)) not in _known:
        names = {name for inner in nested_code(code) for name in inner.co_names}
        module = str(function.__globals__.get("__name__"))
        is_transform = module.startswith("torchvision.") and ".datasets." not in module
        is_plain = not code.co_flags & _SUSPENDS and names.isdisjoint(_FRAME_READERS)
        try:
            is_wanted = is_plain and is_read(function) and not is_transform
            _known[key] = Instrumented(function, hook) if is_wanted else None
        except ValueError:
            _known[key] = None
    return _known[key]


class _Instrumenter(ast.NodeTransformer):
    """`visit` is for a value that is used, and `followed` for one that is only passed on."""

    def __init__(
        self,
        function: FunctionNode,
        code: types.CodeType,
        shadowed: set[str],
        openings: set[ast.AST],
        marks: Boundaries | None,
    ) -> None:
        self._openings = openings
        self._marks = marks
        self._globals = set(global_names(code)) - (vars(builtins).keys() - shadowed)
        self._builtins = set(global_names(code)) - self._globals
        parameters = [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]
        #: The names that may hold an object from outside the call.
        self._outside = {*parameters, *code.co_freevars, *self._globals, CALLEE, ARGUMENT}
        assignments = [node for node in ast.walk(function) if isinstance(node, ast.Assign)]
        for _ in assignments:
            for node in assignments:
                if (name := _sole_target(node)) and self._is_chain(node.value):
                    self._outside.add(name)

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(statements, [])).body  # type: ignore[attr-defined, no-any-return]

    def followed(self, node: ast.expr) -> ast.expr:
        if not self._is_chain(node):
            return self.visit(node)  # type: ignore[no-any-return]
        match node:
            case ast.Name(id=name) if name in self._globals:
                return ast.copy_location(hook_call("outer", node, ast.Constant(name)), node)
            case ast.Attribute(value=ast.Call() as call):  # It is `super()`.
                call.args = [*map(self.followed, call.args)]
                node.value = self._through("attributes", call)
            case ast.Attribute():
                node.value = self._through("attributes", self.followed(node.value))
            case ast.Subscript():
                node.value = self._through("items", self.followed(node.value))
                node.slice = self.visit(node.slice)
        return node

    def visit_Name(self, node: ast.Name | ast.Attribute | ast.Subscript) -> ast.AST:
        if isinstance(node.ctx, ast.Load):
            if self._is_chain(node):
                return self._through("used", self.followed(node))
        elif not isinstance(node, ast.Name) and self._is_chain(node.value):
            node.value = self._through("changed", self.followed(node.value))
            if isinstance(node, ast.Subscript):
                node.slice = self.visit(node.slice)
            return node
        return self.generic_visit(node)

    visit_Attribute = visit_Name
    visit_Subscript = visit_Name

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node.func:
            case ast.Name(id="super") if "super" in self._builtins:
                return self._through("unknown", node)
            case ast.Name(id=name) if name in self._builtins and name in _PURE_BUILTINS:
                return self.generic_visit(node)
            case ast.Attribute(attr=name) if name in _PURE_METHODS and not self._is_chain(
                node.func
            ):
                return self.generic_visit(node)
        rewriting.blame_the_method(node)
        node.func = self._through(
            "opener" if node in self._openings else "callee", self.followed(node.func)
        )
        node.args = [*map(self.followed, node.args)]
        for keyword in node.keywords:
            keyword.value = (
                self.followed(keyword.value) if keyword.arg else self.visit(keyword.value)
            )
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if _sole_target(node) not in self._outside:
            return self.generic_visit(node)
        node.value = self.followed(node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name) or node.target.id not in self._outside:
            return node
        name = node.target.id
        used = self._through("used", ast.copy_location(ast.Name(name, ast.Load()), node))
        return [ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], used), node), node]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.target = self.visit(node.target)
        node.value = node.value and self.visit(node.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        match node:
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant()]):
                node.left = self.followed(node.left)
                return node
            case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[other]) if self._is_chain(
                other
            ):
                node.left = self.visit(node.left)
                node.comparators = [self._through("members", self.followed(other))]
                return node
        return self.generic_visit(node)

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        test = node.test
        node.test = ast.Constant(None)
        self.generic_visit(node)
        node.test = self._condition(test)
        return node

    visit_IfExp = visit_If

    def visit_Pass(self, node: ast.Pass) -> ast.AST:
        if self._marks is not None and node in self._marks.numbers:
            number = ast.Constant(self._marks.numbers[node])
            rest = ast.Return(ast.Call(hook_call("rest"), [], []))
            return ast.copy_location(ast.If(hook_call("boundary", number), [rest], []), node)
        if self._marks is not None and node in self._marks.splits:
            names = CALLEE, ARGUMENT
            target = ast.Tuple([ast.Name(name, ast.Store()) for name in names], ast.Store())
            value = hook_call("split", *(ast.Name(name, ast.Load()) for name in names))
            return ast.copy_location(ast.Assign([target], value), node)
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        # An error may have a cause that does not last.
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(hook_call("unknown")))
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        # An inner function is instrumented when it is called.
        has_effects = node.decorator_list or _has_defaults(node)
        return self._unknown(node) if has_effects else node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        return self._through("unknown", node) if _has_defaults(node) else node

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> list[ast.stmt]:
        modules = [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            modules = ["." * node.level + (node.module or "")]
        check = hook_call("imports", *map(ast.Constant, modules))
        return [ast.copy_location(ast.Expr(check), node), node]

    def _unknown(self, node: ast.stmt) -> list[ast.stmt]:
        return [ast.copy_location(ast.Expr(hook_call("unknown")), node), node]

    visit_ImportFrom = visit_Import
    visit_Global = _unknown
    visit_Nonlocal = _unknown
    visit_ClassDef = _unknown
    visit_AsyncFunctionDef = _unknown
    visit_Match = _unknown

    def _condition(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.BoolOp():
                node.values = [*map(self._condition, node.values)]
            case ast.UnaryOp(op=ast.Not()):
                node.operand = self._condition(node.operand)
            case _ if self._is_chain(node):
                return self._through("tested", self.followed(node))
            case _:
                return self.visit(node)  # type: ignore[no-any-return]
        return node

    def _is_chain(self, node: ast.expr) -> bool:
        """Returns whether it is a name that may be from outside, or attributes and items of one."""
        match node:
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super"))):
                return "super" in self._builtins
            case ast.Attribute(value=inner) | ast.Subscript(value=inner):
                return self._is_chain(inner)
        return isinstance(node, ast.Name) and node.id in self._outside

    @staticmethod
    def _through(method: str, value: ast.expr) -> ast.expr:
        return ast.copy_location(hook_call(method, value), value)


def _sole_target(node: ast.Assign) -> str | None:
    match node.targets:
        case [ast.Name(id=name)]:
            return name
    return None


def _has_defaults(node: FunctionNode) -> bool:
    defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
    return not all(isinstance(each, ast.Constant) for each in defaults)
