"""Running a function's expressions once, with the index standing for a whole batch.

It is sound by construction. Only the constructs that have a method here or in `evaluator` are
accepted, every operation checks the exact types that it is given, and none has an effect. So
whenever anything is refused, the batch can be left to the dataset's own code.
"""

import abc
import ast
import contextlib
import operator
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from stoker.planning.attributes import Property, attribute, class_attribute, stored_attribute
from stoker.planning.programs import arithmetic, calls, frames, hdf5, indexing, pictures, text
from stoker.planning.programs.scopes import Scope
from stoker.planning.programs.values import (
    ATOMS,
    DictView,
    Ints,
    Local,
    Objects,
    Varying,
    Window,
    atoms,
    refusal,
)
from stoker.planning.reading import is_read
from stoker.planning.source import NoPlan
from stoker.transport.pool import Pool

# Modules whose attributes are watched as library code, so that a snapshot need not hold them.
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
# A loop is run once for each item in every batch, so a long one costs more than it saves.
_MAX_ITERATIONS = 256


class Refused(NoPlan):
    """A piece of syntax that is not compiled. The message begins with its file and line."""

    def __init__(self, function: types.FunctionType, node: Any, why: str) -> None:
        source = ast.unparse(node).splitlines()[0]
        super().__init__(
            f"{Path(function.__code__.co_filename).name}:{node.lineno} `{source}`: {why}"
        )
        self.module = function.__globals__.get("__name__")
        self.why = why


class ExpressionEvaluator(abc.ABC):
    """Gives the value of an expression for all the samples of one batch."""

    #: For each class of syntax, its method `_on_<class name>`.
    _handlers: ClassVar[dict[type, Callable[[Any, Any], Any]]]
    #: Whether it is in a branch that only some of the samples take.
    _is_conditional = False

    def __init_subclass__(cls) -> None:
        names = [name for name in dir(cls) if name.startswith("_on_")]
        cls._handlers = {getattr(ast, name[4:]): getattr(cls, name) for name in names}

    def __init__(
        self, dataset: Any, scope: Scope, fixed: dict[ast.AST, Any], count: int, pool: Pool
    ) -> None:
        """`fixed` has the values of expressions that cannot change."""
        self._dataset = dataset
        self._scope = scope
        self._fixed = fixed
        self._count = count
        self._pool = pool
        #: Each image that was opened or transformed, in order, by the call that gave it.
        self.pictures: list[tuple[ast.Call, pictures.Pictures]] = []
        self.uses_pandas = False
        #: The dataset's attributes that were read.
        self.read: set[str] = set()
        #: Whether any sample could use only what `Program.snapshot` keeps: one method, with its
        #: globals and the dataset's attributes. A batch that falls back is then safe to make in the
        #: main process. So it is cleared by reading more, and by skipping code because of what the
        #: samples at hand are like.
        self.fits_snapshot = True

    def visit(self, node: Any) -> Any:
        """Returns an expression's value, or runs a statement. Raises `Refused`."""
        if node in self._fixed:
            return self._fixed[node]
        try:
            return self._handlers[type(node)](self, node)
        except Refused:
            raise
        except Exception as error:
            why = str(error) if isinstance(error, NoPlan) else f"it raises {type(error).__name__}"
            if type(node) not in self._handlers:
                why = "this kind of syntax is not compiled"
            elif self._is_conditional and not isinstance(error, NoPlan):
                why = "under a condition on the sample, it has to work for every sample"
            raise Refused(self._scope.function, node, why) from error

    @abc.abstractmethod
    def _inline(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Runs the body of a Python function, and returns its result."""

    @abc.abstractmethod
    def _assign(self, target: ast.expr, value: Any) -> None:
        """Runs `target = value`."""

    def _on_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _on_Name(self, node: ast.Name) -> Any:
        return self._scope.read(node.id)

    def _on_IfExp(self, node: ast.IfExp) -> Any:
        if type(truths := self._truths(node.test)) is bool:
            return self.visit(node.body if truths else node.orelse)
        with self._both_ways():
            return self._merged(truths, self.visit(node.body), self.visit(node.orelse))

    def _on_Tuple(self, node: ast.Tuple) -> Local:
        return Local(tuple(self._spread(node.elts)))

    def _on_List(self, node: ast.List) -> Local:
        return Local(self._spread(node.elts))

    def _on_Dict(self, node: ast.Dict) -> Local:
        pairs = zip(node.keys, node.values, strict=True)
        return Local({self._key(key): self.visit(value) for key, value in pairs})

    def _on_DictComp(self, node: ast.DictComp) -> Local:
        return Local({self._key(node.key): self.visit(node.value) for _ in self._loop(node)})

    def _on_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Local:
        return Local([self.visit(node.elt) for _ in self._loop(node)])

    def _on_Slice(self, node: ast.Slice) -> Any:
        ends = [part and self.visit(part) for part in (node.lower, node.upper, node.step)]
        if type(ends[0]) is Ints and type(ends[1]) is Ints and ends[2] is None:
            return Window(ends[0], ends[1])
        if indexing.is_fixed(fixed := slice(*ends)):
            return fixed
        if ends[2] is not None:
            raise NoPlan("a window with a step is not compiled")
        return Window(*(arithmetic.as_ints(end, self._count) for end in ends[:2]))

    def _on_Subscript(self, node: ast.Subscript) -> Any:
        container = self.visit(node.value)
        key = self.visit(node.slice)
        if type(container) not in _GATHERED and type(container) not in indexing.CONTAINERS:
            if frames.handles(container):
                self.uses_pandas = True
                return frames.subscript(container, key)
            if hdf5.handles(container):
                self.fits_snapshot = False  # A worker would keep the file open.
                return hdf5.subscript(container, key)
            if method := _special_method(container, "__getitem__"):
                return self._inline(method, [container, key], {})
        return indexing.subscript(container, key, self._count, self._pool)

    def _on_BinOp(self, node: ast.BinOp) -> Any:
        return self._combine(node.op, self.visit(node.left), self.visit(node.right))

    def _on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            truths = self._truths(node.operand)
            return not truths if type(truths) is bool else Objects([not t for t in truths])
        if not isinstance(node.op, ast.USub):
            raise NoPlan("its operator is not compiled")
        if type(value := self.visit(node.operand)) not in (int, float):
            raise NoPlan("it is compiled for a fixed number")
        return -value

    def _on_Compare(self, node: ast.Compare) -> Any:
        sides = [self.visit(node.left), self.visit(node.comparators[0])]
        for later in node.comparators[1:]:
            with self._both_ways():
                sides.append(self.visit(later))
        result, *links = map(self._compare, node.ops, sides, sides[1:])
        for link in links:
            result = text.for_each(
                lambda first, second: first and second, self._count, result, link
            )
        return result

    def _compare(self, symbol: ast.cmpop, left: Any, right: Any) -> Any:
        kind = type(symbol)
        count = self._count
        if kind in _COMPARISONS:
            return text.on_atoms(_COMPARISONS[kind])(count, left, right)
        if kind in (ast.In, ast.NotIn):
            found = text.contains(count, right, left)
        elif right is not None:
            raise NoPlan("`is` is compiled for None")
        elif type(left) is Objects:
            found = Objects([item is None for item in left.items])
        else:
            found = left is None
        return found if kind in (ast.In, ast.Is) else text.for_each(operator.not_, count, found)

    def _on_JoinedStr(self, node: ast.JoinedStr) -> Any:
        joined = ""
        for part in node.values:
            joined = arithmetic.combine(operator.add, joined, self.visit(part), self._count)
        return joined

    def _on_FormattedValue(self, node: ast.FormattedValue) -> Any:
        if node.conversion != -1:
            raise NoPlan("its conversion is not compiled")
        value = self.visit(node.value)
        form = node.format_spec and self.visit(node.format_spec)
        return arithmetic.combine(format, value, "" if form is None else form, self._count)

    def _on_Attribute(self, node: ast.Attribute) -> Any:
        return self._attribute(self.visit(node.value), node.attr)

    def _on_Call(self, node: ast.Call) -> Any:
        arguments: list[Any] = []
        if node.func in self._fixed or not isinstance(node.func, ast.Attribute):
            function = self.visit(node.func)
        elif calls.has_compiled_methods(owner := self.visit(node.func.value)):
            return self._apply(node, calls.method_for(node.func.attr), [owner])
        else:
            function = self._attribute(owner, node.func.attr)
        if operation := calls.operation_for(function):
            return self._apply(node, operation, [])
        if function is super or function is tuple or function is list:
            return self._call_class(function, node)
        if type(function) is types.MethodType:
            arguments = [function.__self__]
            function = function.__func__
        elif method := _special_method(function, "__call__"):
            arguments = [function]
            function = method
        if type(function) is not types.FunctionType or not is_read(function):
            raise NoPlan("Stoker has no batched version of this function")
        keywords = {keyword.arg or "**": self.visit(keyword.value) for keyword in node.keywords}
        return self._inline(function, arguments + self._spread(node.args), keywords)

    def _apply(self, node: ast.Call, operation: calls.Operation, arguments: list[Any]) -> Any:
        """Calls one of the operations of `calls` with the node's arguments."""
        for keyword in node.keywords:
            if keyword.arg not in calls.KEYWORDS.get(operation, ("dtype",)):
                raise NoPlan(f"the keyword {keyword.arg or '**'} is not compiled")
        for argument in node.args:
            arguments.append(self.visit(argument))
        keywords = {str(keyword.arg): self.visit(keyword.value) for keyword in node.keywords}
        if operation is calls.length and (method := _special_method(arguments[0], "__len__")):
            if type(length := self._inline(method, arguments, keywords)) is not int or length < 0:
                raise refusal(length)
            return length
        if operation is frames.drop:
            self.uses_pandas = True
        elif operation is calls.append:
            self._check_unconditional()
        elif operation in (calls.length, calls.is_instance) and isinstance(arguments[0], Varying):
            self.fits_snapshot = False  # Another batch may have another answer.
        result = operation(self._count, *arguments, **keywords)
        if type(result) is pictures.Pictures:
            self._check_unconditional()
            self.pictures.append((node, result))
        elif type(result) is pictures.OpenFiles:  # Opening can fail, so it has to be an image's.
            self._check_unconditional()
            self.pictures.append((node, pictures.Pictures(result.paths, None)))
            self.fits_snapshot = False
        return result

    def _call_class(self, kind: Any, node: ast.Call) -> Any:
        """`super()`, `tuple()` or `list()`."""
        if node.keywords:
            raise NoPlan("its keywords are not compiled")
        if kind is not super:
            (source,) = node.args
            is_lazy = isinstance(source, ast.GeneratorExp)
            made = self._on_ListComp(source) if is_lazy else self.visit(source)  # type: ignore[arg-type]
            return Local(kind(self._items(made)))
        self.fits_snapshot = False
        names = ("__class__", self._scope.function.__code__.co_varnames[0])
        base, this = map(self.visit, node.args) if node.args else map(self._scope.read, names)
        if not any(base is each for each in type(this).__mro__):
            raise NoPlan("super() is compiled in the methods of an instance")
        return super(base, this)

    def _attribute(self, owner: Any, name: str) -> Any:
        if owner is self._dataset:
            self.read.add(name)
        elif type(owner) is types.ModuleType:
            self.fits_snapshot &= owner.__name__ in _MODULES
        elif frames.handles(owner):
            self.uses_pandas = True
            return frames.attribute(owner, name)
        elif type(owner) is Objects and ATOMS.isdisjoint(map(type, owner.items)):
            self.fits_snapshot = False
            return Objects([stored_attribute(record, name) for record in owner.items])
        elif isinstance(owner, Varying) or type(owner) in ATOMS:
            return text.path_attribute(self._count, owner, name)
        else:
            self.fits_snapshot = False
        if type(value := attribute(owner, name)) is not Property:
            return value
        if type(value.getter) is not types.FunctionType or not is_read(value.getter):
            raise NoPlan("Stoker has no batched version of this property")
        return self._inline(value.getter, [value.instance], {})

    def _combine(self, symbol: ast.operator, left: Any, right: Any) -> Any:
        if type(symbol) not in arithmetic.OPERATORS:
            raise NoPlan("its operator is not compiled")
        if type(left) is str and type(right) is Local and type(symbol) is ast.Mod:
            return text.interpolate(self._count, left, right)
        return arithmetic.combine(arithmetic.OPERATORS[type(symbol)], left, right, self._count)

    def _spread(self, nodes: list[ast.expr]) -> list[Any]:
        """The values of some expressions, with each `*iterable` among them opened."""
        values = []
        for node in nodes:
            if type(node) is ast.Starred:
                values += self._items(self.visit(node.value))
            else:
                values.append(self.visit(node))
        return values

    def _items(self, source: Any) -> list[Any]:
        """What a loop over `source` gives, if every sample's loop is as long."""
        members = source.members if type(source) is Local else source
        if type(source) is DictView:
            members = source.listed()
        if type(members) not in (list, tuple, dict, range):
            raise refusal(source)
        if len(members) > _MAX_ITERATIONS:
            raise NoPlan(f"a loop over more than {_MAX_ITERATIONS} items is not compiled")
        return list(members)

    def _loop(self, node: ast.DictComp | ast.ListComp | ast.GeneratorExp) -> Iterator[None]:
        """Yields once for each item of a comprehension, with the loop's variables set."""
        loop, *others = node.generators
        if others or loop.ifs or loop.is_async:
            raise NoPlan("only one loop, without a condition, is compiled")
        items = self._items(self.visit(loop.iter))
        outside = self._scope.variables
        self._scope.variables = outside.copy()
        for item in items:
            self._assign(loop.target, item)
            yield
        self._scope.variables = outside

    def _key(self, node: ast.expr | None) -> Any:
        if node is None or type(key := self.visit(node)) not in (str, int):
            raise NoPlan("a key is not a fixed string or int")
        return key

    def _truths(self, node: ast.expr) -> bool | list[bool]:
        """A condition's truth: one bool if every sample has the same, and else each sample's."""
        if not isinstance(node, ast.BoolOp):
            value = self.visit(node)
            if not isinstance(value, Varying):
                kind = type(value)
                has_own_truth = hasattr(kind, "__bool__") or hasattr(kind, "__len__")
                if has_own_truth and kind not in ATOMS and kind not in indexing.CONTAINERS:
                    raise refusal(value)
                return bool(value)
            # It is a list even where all agree, so that every batch reads the same names.
            return list(map(bool, atoms(value, self._count)))
        settles = isinstance(node.op, ast.Or)
        for place, operand in enumerate(node.values):
            if (truths := self._truths(operand)) is settles:
                return settles
            if type(truths) is list:
                with self._both_ways():
                    rest = [self._truths(later) for later in node.values[place + 1 :]]
                columns = [t if type(t) is list else [t] * self._count for t in (truths, *rest)]
                return list(map(any if settles else all, zip(*columns, strict=True)))
        return not settles

    @contextlib.contextmanager
    def _both_ways(self) -> Iterator[None]:
        """Marks code that is run for all the samples, although only some would reach it."""
        outer = self._is_conditional
        self._is_conditional = True
        with np.errstate(all="raise"):  # Or it would warn for a sample that never gets here.
            yield
        self._is_conditional = outer

    def _check_unconditional(self) -> None:
        if self._is_conditional:
            raise NoPlan("it is under a condition that may differ between samples")

    def _merged(self, truths: list[bool], first: Any, second: Any) -> Any:
        """Each sample's value from `first` where its condition holds, and else from `second`."""
        if first is second:
            return first
        rows = zip(truths, atoms(first, self._count), atoms(second, self._count), strict=True)
        return Objects([a if truth else b for truth, a, b in rows])


def _special_method(value: Any, name: str) -> types.FunctionType | None:
    """The method that Python's syntax would call on `value`, if the compiler reads it."""
    method = class_attribute(type(value), name)
    return method if type(method) is types.FunctionType and is_read(method) else None
