"""A copy of `__getitem__` that hands its calls on images to a hook, and is otherwise unchanged.

It runs for one sample at a time, so every read and write happens where the user wrote it.

    image = Image.open(path).convert("RGB")
    return self.transform(image), label

becomes

    image = hook.convert(hook.call(Image.open, path), "RGB")
    return hook.real(hook.call(self.transform, image)), label

`call` and `convert` may return a file that is yet to be decoded. Every other use of such a value
goes through `real`, which decodes it.
"""

import ast
import copy
import functools
import types
from typing import Any

from stoker.planning.source import NoPlan

_HOOK = "_stoker_hook"


@functools.lru_cache(maxsize=256)
def with_hook(
    method: ast.FunctionDef, calls: frozenset[ast.Call], original: types.CodeType
) -> types.CodeType:
    """The code of `method`, with the hook as a third parameter and `calls` handed to it."""
    copies: dict[int, Any] = {}
    method = copy.deepcopy(method, copies)
    rewriter = _Rewriter(method, {copies[id(call)] for call in calls})
    method.body = [rewriter.visit(statement) for statement in method.body]
    method.args.args.append(ast.arg(_HOOK))
    # The enclosing function makes the same names free variables.
    module: Any = ast.parse(f"def outer({', '.join(original.co_freevars)}): pass")
    module.body[0].body = [method]
    compiled = compile(ast.fix_missing_locations(module), original.co_filename, "exec")
    code = last_code(last_code(compiled))
    if code.co_freevars != original.co_freevars or not {*original.co_names} <= {*code.co_names}:
        raise NoPlan("__getitem__ uses a name that is private to its class")
    return code


def last_code(code: types.CodeType) -> types.CodeType:
    """Returns the code of the last function that `code` defines."""
    return [constant for constant in code.co_consts if isinstance(constant, types.CodeType)][-1]


class _Rewriter(ast.NodeTransformer):
    """Rewrites the statements of one method in place."""

    def __init__(self, method: ast.FunctionDef, calls: set[ast.Call]) -> None:
        self._calls = calls
        #: The local variables that may hold a file which is yet to be decoded.
        self._names = {name for node in ast.walk(method) if (name := self._assigned(node))}

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if self._assigned(node) is None:
            return self.generic_visit(node)
        node.value = self._undecoded(node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if node not in self._calls:
            return self.generic_visit(node)
        return _call_hook("real", [self._undecoded(node)], node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        is_read = node.id in self._names and isinstance(node.ctx, ast.Load)
        return _call_hook("real", [node], node) if is_read else node

    def _assigned(self, node: ast.AST) -> str | None:
        """The one variable that a statement assigns the result of a hooked call to."""
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if value in self._calls:
                return name
        return None

    def _undecoded(self, node: ast.expr) -> Any:
        """An expression in a place where a file may stay undecoded."""
        if not isinstance(node, ast.Call) or node not in self._calls:
            return node if isinstance(node, ast.Name) else self.visit(node)
        arguments = list(map(self._undecoded, node.args))
        if isinstance(node.func, ast.Attribute) and node.func.attr == "convert":
            return _call_hook("convert", [self._undecoded(node.func.value), *arguments], node)
        return _call_hook("call", [self.visit(node.func), *arguments], node)


def _call_hook(name: str, arguments: list[ast.expr], place: ast.AST) -> ast.Call:
    function = ast.Attribute(ast.Name(_HOOK, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, arguments, []), place)
