"""Running the syntax of `__getitem__` once, with the index standing for a whole batch.

It is sound by construction. Only the constructs that have a method here are accepted, every
operation checks the exact types that it is given, and none has an effect. So whenever anything is
refused, the batch can be left to the dataset's own code.
"""

import ast
import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from stoker.planning.programs import arithmetic, calls, frames, indexing, pictures
from stoker.planning.programs.values import (
    ATOMS,
    DictView,
    Ints,
    Local,
    Objects,
    Varying,
    Window,
    refusal,
)
from stoker.planning.source import NoPlan
from stoker.transport.pool import Pool

_MODULES = ("torch", "numpy", "os", "posixpath", "ntpath", "pathlib", "PIL", "PIL.Image")
_COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_GATHERED = (torch.Tensor, *indexing.ARRAYS)
_MISSING = object()


class Refused(NoPlan):
    def __init__(self, node: Any, why: str) -> None:
        self.node = node
        self.why = why


class Evaluator:
    """One batch."""

    def __init__(
        self,
        dataset: Any,
        outer: Callable[[str], Any],
        fixed: dict[ast.AST, Any],
        count: int,
        pool: Pool,
    ) -> None:
        """`outer` looks a name up in the closure, the globals and the builtins.

        `fixed` has the values of expressions that cannot change.
        """
        self._dataset = dataset
        self._outer = outer
        self._count = count
        self._pool = pool
        self._fixed = fixed
        self._locals: dict[str, Any] = {}
        #: Each image that was opened or transformed, in order, by the call that gave it.
        self.pictures: list[tuple[ast.Call, pictures.Pictures]] = []
        self.uses_pandas = False
        #: The dataset's attributes that were read.
        self.read: set[str] = set()

    def run(self, method: ast.FunctionDef, index: Any) -> Any:
        this, key = method.args.args
        self._locals = {this.arg: self._dataset, key.arg: index}
        returned = self._block(method.body)
        return returned and returned[0]

    def evaluate(self, node: ast.expr, this: str) -> Any:
        """An expression that uses no local but `this`, the dataset."""
        self._locals = {this: self._dataset}
        return self._visit(node)

    def _block(self, statements: list[ast.stmt]) -> tuple[Any] | None:
        """A statement gives None, or in a tuple what the method returns."""
        for statement in statements:
            if returned := self._visit(statement):
                return (returned[0],)
        return None

    def _visit(self, node: Any) -> Any:
        if node in self._fixed:
            return self._fixed[node]
        if (handle := _HANDLERS.get(type(node))) is None:
            raise Refused(node, "it is not a compiled construct")
        try:
            return handle(self, node)
        except Refused:
            raise
        except Exception as error:
            raise Refused(node, str(error) if isinstance(error, NoPlan) else "it fails") from error

    def _on_Return(self, node: ast.Return) -> tuple[Any]:
        return (node.value and self._visit(node.value),)

    def _on_Expr(self, node: ast.Expr) -> None:
        if not isinstance(node.value, ast.Constant):
            raise NoPlan("it is there for its effect")

    def _on_Assign(self, node: ast.Assign) -> None:
        value = self._visit(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _on_If(self, node: ast.If) -> tuple[Any] | None:
        return self._block(node.body if self._truth(node.test) else node.orelse)

    def _on_IfExp(self, node: ast.IfExp) -> Any:
        return self._visit(node.body if self._truth(node.test) else node.orelse)

    def _on_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _on_Name(self, node: ast.Name) -> Any:
        return self._locals[node.id] if node.id in self._locals else self._outer(node.id)

    def _on_Tuple(self, node: ast.Tuple) -> Local:
        return Local(tuple(map(self._visit, node.elts)))

    def _on_List(self, node: ast.List) -> Local:
        return Local(list(map(self._visit, node.elts)))

    def _on_Dict(self, node: ast.Dict) -> Local:
        pairs = zip(node.keys, node.values, strict=True)
        return Local({self._key(key): self._visit(value) for key, value in pairs})

    def _on_DictComp(self, node: ast.DictComp) -> Local:
        loop, *others = node.generators
        if others or loop.ifs or loop.is_async:
            raise NoPlan("only one loop, without a condition, is compiled")
        source = self._visit(loop.iter)
        items = source.members if type(source) in (Local, DictView) else source
        if type(items) not in (list, tuple, dict):
            raise refusal(source)
        outside = self._locals
        self._locals = self._locals.copy()
        made = {}
        for item in items:
            self._assign(loop.target, item)
            key = self._key(node.key)
            made[key] = self._visit(node.value)
        self._locals = outside
        return Local(made)

    def _on_Slice(self, node: ast.Slice) -> Any:
        ends = [part and self._visit(part) for part in (node.lower, node.upper, node.step)]
        if type(ends[0]) is Ints and type(ends[1]) is Ints and ends[2] is None:
            return Window(ends[0], ends[1])
        if indexing.is_fixed(fixed := slice(*ends)):
            return fixed
        if ends[2] is not None:
            raise NoPlan("a window with a step is not compiled")
        return Window(*(arithmetic.as_ints(end, self._count) for end in ends[:2]))

    def _on_Subscript(self, node: ast.Subscript) -> Any:
        container = self._visit(node.value)
        key = self._visit(node.slice)
        if type(container) not in _GATHERED and frames.handles(container):
            self.uses_pandas = True
            return frames.subscript(container, key)
        return indexing.subscript(container, key, self._count, self._pool)

    def _on_BinOp(self, node: ast.BinOp) -> Any:
        if type(node.op) not in arithmetic.OPERATORS:
            raise NoPlan("its operator is not compiled")
        left, right = self._visit(node.left), self._visit(node.right)
        return arithmetic.combine(arithmetic.OPERATORS[type(node.op)], left, right, self._count)

    def _on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return not self._truth(node.operand)
        if isinstance(node.op, ast.USub) and type(value := self._visit(node.operand)) in (
            int,
            float,
        ):
            return -value
        raise NoPlan("it is compiled for a fixed number")

    def _on_Compare(self, node: ast.Compare) -> bool:
        if len(node.ops) == 1:
            kind = type(node.ops[0])
            sides = (self._visit(node.left), self._visit(node.comparators[0]))
            if kind in (ast.Is, ast.IsNot) and sides[1] is None and type(sides[0]) is not Objects:
                return (sides[0] is None) == (kind is ast.Is)
            if kind in _COMPARISONS and {int, float, bool, str}.issuperset(map(type, sides)):
                return bool(_COMPARISONS[kind](*sides))
        raise NoPlan("it may differ between samples")

    def _on_JoinedStr(self, node: ast.JoinedStr) -> Any:
        text = ""
        for part in node.values:
            text = arithmetic.combine(operator.add, text, self._visit(part), self._count)
        return text

    def _on_FormattedValue(self, node: ast.FormattedValue) -> Any:
        if node.conversion != -1:
            raise NoPlan("its conversion is not compiled")
        value = self._visit(node.value)
        form = node.format_spec and self._visit(node.format_spec)
        return arithmetic.combine(format, value, "" if form is None else form, self._count)

    def _on_Attribute(self, node: ast.Attribute) -> Any:
        return self._attribute(self._visit(node.value), node.attr)

    def _on_Call(self, node: ast.Call) -> Any:
        arguments: list[Any] = []
        if node.func in self._fixed or not isinstance(node.func, ast.Attribute):
            operation = calls.operation_for(self._visit(node.func))
        elif (owner := self._visit(node.func.value)) is self._dataset or type(
            owner
        ) is types.ModuleType:
            operation = calls.operation_for(self._attribute(owner, node.func.attr))
        elif node.func.attr in calls.METHODS:
            operation = calls.METHODS[node.func.attr]
            arguments = [owner]
        else:
            raise NoPlan("it is not a known method")
        if len(node.keywords) > 1 or (node.keywords and node.keywords[0].arg != "dtype"):
            raise NoPlan("dtype is the only keyword that is compiled")
        arguments += map(self._visit, node.args)
        keywords = {"dtype": self._visit(node.keywords[0].value)} if node.keywords else {}
        result = operation(self._count, *arguments, **keywords)
        if type(result) is pictures.Pictures:
            self.pictures.append((node, result))
        return result

    def _attribute(self, owner: Any, name: str) -> Any:
        if owner is self._dataset:
            return self._own_attribute(name)
        if type(owner) is types.ModuleType and owner.__name__ in _MODULES:
            return vars(owner)[name]
        if frames.handles(owner):
            self.uses_pandas = True
            return frames.attribute(owner, name)
        raise refusal(owner)

    def _own_attribute(self, name: str) -> Any:
        if name.startswith("__"):
            raise NoPlan("its name is private to a class")
        in_class = _MISSING
        for kind in type(self._dataset).__mro__:
            if name in kind.__dict__:
                if hasattr(type(in_class := kind.__dict__[name]), "__get__"):
                    raise NoPlan("it is a property or a method")
                break
        if (value := vars(self._dataset).get(name, in_class)) is _MISSING:
            raise NoPlan("the dataset has no such attribute")
        self.read.add(name)
        return value

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._locals[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            for member, part in zip(
                target.elts, self._unpack(value, len(target.elts)), strict=True
            ):
                self._assign(member, part)
        elif (
            isinstance(target, ast.Subscript)
            and type(holder := self._visit(target.value)) is Local
            and type(holder.members) is dict
        ):
            holder.members[self._key(target.slice)] = value
        else:
            raise NoPlan("it changes something outside the method")

    def _unpack(self, value: Any, size: int) -> list[Any]:
        members = value.members if type(value) is Local else value
        if type(members) in (tuple, list):
            return list(members)
        if type(value) is Objects and {tuple, list}.issuperset(map(type, value.items)):
            return [Objects(list(column)) for column in zip(*value.items, strict=True)]
        raise refusal(value)

    def _key(self, node: ast.expr | None) -> Any:
        if node is None or type(key := self._visit(node)) not in (str, int):
            raise NoPlan("a key is not a fixed string or int")
        return key

    def _truth(self, node: ast.expr) -> bool:
        if isinstance(node, ast.BoolOp):
            return (all if isinstance(node.op, ast.And) else any)(map(self._truth, node.values))
        value = self._visit(node)
        kind = type(value)
        has_own_truth = hasattr(kind, "__bool__") or hasattr(kind, "__len__")
        if isinstance(value, Varying) or (
            has_own_truth and kind not in ATOMS | indexing.CONTAINERS
        ):
            raise Refused(node, "it may differ between samples")
        return bool(value)


_HANDLERS = {
    getattr(ast, name.removeprefix("_on_")): handler
    for name, handler in vars(Evaluator).items()
    if name.startswith("_on_")
}
