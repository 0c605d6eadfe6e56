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
from stoker.planning.programs import (
    arithmetic,
    calls,
    extensions,
    frames,
    hdf5,
    indexing,
    memmaps,
    pictures,
    sequences,
    text,
)
from stoker.planning.programs.scopes import Scope
from stoker.planning.programs.values import (
    ATOMS,
    OPEN_END,
    DictView,
    Ints,
    Local,
    Objects,
    Operation,
    Ragged,
    Tensors,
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
COMPARISONS: dict[type, arithmetic.Operator] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_GATHERED = (torch.Tensor, *indexing.ARRAYS)
_QUESTIONS = (calls.length, calls.is_instance, sequences.size)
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
    #: The last call that made a tensor in memory of its own.
    _allocating_call: ast.Call | None = None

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
        members: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                members |= calls.members_of_dict(self.visit(value))
            else:
                name = self._key(key)
                members[name] = self.visit(value)
        return Local(members)

    def _on_DictComp(self, node: ast.DictComp) -> Local:
        turns = self._loop(node, self._iterable(node.generators[0].iter))
        return Local({self._key(node.key): self.visit(node.value) for _ in turns})

    def _on_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        return self._listed(node, self._iterable(node.generators[0].iter))

    def _listed(self, node: ast.ListComp | ast.GeneratorExp, source: Any) -> Any:
        """The list of a comprehension's items."""
        return Local([self.visit(node.elt) for _ in self._loop(node, source)])

    def _iterable(self, node: ast.expr) -> Any:
        """The value of an expression that is looped over at once, and so may be an iterator."""
        return self._on_ListComp(node) if type(node) is ast.GeneratorExp else self.visit(node)

    def _on_Slice(self, node: ast.Slice) -> Any:
        ends = [part and self.visit(part) for part in (node.lower, node.upper, node.step)]
        if type(ends[0]) is Ints and type(ends[1]) is Ints and ends[2] is None:
            return Window(ends[0], ends[1])
        if indexing.is_fixed(fixed := slice(*ends)):
            return fixed
        if ends[2] is not None:
            raise NoPlan("a window with a step is not compiled")
        start, stop = (calls.METHODS["item"](0, e) if type(e) is Tensors else e for e in ends[:2])
        ends = [0 if start is None else start, OPEN_END if stop is None else stop]
        return Window(*(arithmetic.as_ints(end, self._count) for end in ends))

    def _on_Subscript(self, node: ast.Subscript) -> Any:
        inner = node.value
        if type(inner) is not ast.Attribute or inner.attr != "shape":
            return self._subscript(self.visit(inner), self.visit(node.slice))
        owner = self.visit(inner.value)
        key = self.visit(node.slice)
        if sequences.has_shape(owner) and type(key) is int:
            self.fits_snapshot = False
            return sequences.shape(self._count, owner).members[key]
        return self._subscript(self._attribute(owner, "shape"), key)

    def _subscript(self, container: Any, key: Any) -> Any:
        if type(container) not in _GATHERED and type(container) not in indexing.CONTAINERS:
            if frames.handles(container):
                self.uses_pandas = True
                return frames.subscript(container, key)
            if hdf5.handles(container):
                self.fits_snapshot = False  # A worker would keep the file open.
                return hdf5.subscript(container, key)
            if extensions.is_table(container):
                self.fits_snapshot = False
                return extensions.rows_of(container, indexing.positions(key), together=False)
            if method := _special_method(container, "__getitem__"):
                return self._inline(method, [container, key], {})
        return indexing.subscript(container, key, self._count, self._pool)

    def _on_BinOp(self, node: ast.BinOp) -> Any:
        return self._combine(node.op, self.visit(node.left), self.visit(node.right))

    def _on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            truths = self._truths(node.operand)
            return not truths if type(truths) is bool else Objects([not t for t in truths])
        return self._negated(node.op, self.visit(node.operand))

    def _negated(self, symbol: ast.unaryop, value: Any) -> Any:
        if not isinstance(symbol, ast.USub):
            raise NoPlan("its operator is not compiled")
        if type(value) is Ints:
            return arithmetic.combine(operator.sub, 0, value, self._count)
        if type(value) not in (int, float):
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
        if kind in COMPARISONS and sequences.is_compared(left, right):
            return sequences.compare(COMPARISONS[kind], left, right, count)
        if kind in COMPARISONS:
            return text.on_atoms(COMPARISONS[kind])(count, left, right)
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
        if node.func in self._fixed or not isinstance(node.func, ast.Attribute):
            function = self.visit(node.func)
        elif calls.has_compiled_methods(owner := self.visit(node.func.value)):
            return self._call_method(node, owner, node.func.attr)
        else:
            function = self._attribute(owner, node.func.attr)
        return self._call(node, function)

    def _call_method(self, node: ast.Call, owner: Any, name: str) -> Any:
        operation = calls.method_for(name)
        return self._apply(node, operation, [owner, *self._spread(node.args)], self._keywords(node))

    def _call(self, node: ast.Call, function: Any) -> Any:
        if operation := calls.operation_for(function):
            return self._apply(node, operation, self._spread(node.args), self._keywords(node))
        if function is super or function is tuple or function is list:
            return self._call_class(function, node)
        function, arguments = python_function(function)
        return self._inline(function, arguments + self._spread(node.args), self._keywords(node))

    def _keywords(self, node: ast.Call) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            given = {keyword.arg: value} if keyword.arg else calls.members_of_dict(value)
            if not keywords.keys().isdisjoint(given):
                raise NoPlan("it is given a keyword twice")
            keywords |= given
        return keywords

    def _apply(
        self, node: ast.Call, operation: Operation, arguments: list[Any], keywords: dict[str, Any]
    ) -> Any:
        """Calls one of the operations of `calls`."""
        for name in keywords if type(operation) is not extensions.Rule else ():
            if name not in calls.KEYWORDS.get(operation, ("dtype",)):
                raise NoPlan(f"the keyword {name} is not compiled")
        if operation is calls.length and (method := _special_method(arguments[0], "__len__")):
            if type(length := self._inline(method, arguments, keywords)) is not int or length < 0:
                raise refusal(length)
            return length
        if operation is frames.drop:
            self.uses_pandas = True
        elif operation is calls.append or operation is calls.pop:
            self._check_changeable(arguments[0])
        elif operation in calls.ALLOCATING:
            self._allocating_call = node
        elif type(operation) is extensions.Rule or operation in (memmaps.memmap, memmaps.load):
            self.fits_snapshot = False
        elif operation in _QUESTIONS and isinstance(arguments[0], Varying):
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
            return self._collected(kind, self._iterable(source))
        self.fits_snapshot = False
        names = ("__class__", self._scope.function.__code__.co_varnames[0])
        base, this = map(self.visit, node.args) if node.args else map(self._scope.read, names)
        if not any(base is each for each in type(this).__mro__):
            raise NoPlan("super() is compiled in the methods of an instance")
        return super(base, this)

    def _collected(self, kind: type, source: Any) -> Any:
        """`tuple(source)` or `list(source)`."""
        if kind is list and type(source) in (Objects, Ragged) and sequences.kind_of(source) is list:
            return sequences.copied_list(source, self._count)
        return Local(kind(self._items(source)))

    def _attribute(self, owner: Any, name: str) -> Any:
        if owner is self._dataset:
            self.read.add(name)
        elif type(owner) is types.ModuleType:
            self.fits_snapshot &= owner.__name__ in _MODULES
        elif frames.handles(owner):
            self.uses_pandas = True
            return frames.attribute(owner, name)
        elif (
            type(owner) is Local
            and owner.first is not None
            and not hasattr(type(owner.first), name)
        ):
            return owner.members[name]
        elif type(owner) is Objects and ATOMS.isdisjoint(map(type, owner.items)):
            self.fits_snapshot = False
            return Objects([stored_attribute(record, name) for record in owner.items])
        elif isinstance(owner, Varying) or type(owner) in ATOMS:
            return text.path_attribute(self._count, owner, name)
        else:
            self.fits_snapshot = False
            if extensions.is_token_attribute(owner, name):
                return getattr(owner, name)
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
        return sequences.combine(arithmetic.OPERATORS[type(symbol)], left, right, self._count)

    def _spread(self, nodes: list[ast.expr]) -> list[Any]:
        """The values of some expressions, with each `*iterable` among them opened."""
        values = []
        for node in nodes:
            if type(node) is ast.Starred:
                values += self._items(self._iterable(node.value))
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

    def _loop(
        self, node: ast.DictComp | ast.ListComp | ast.GeneratorExp, source: Any
    ) -> Iterator[None]:
        """Yields once for each item of a comprehension, with the loop's variables set."""
        loop, *others = node.generators
        if others or loop.is_async:
            raise NoPlan("only one loop is compiled")
        items = self._items(source)
        outside = self._scope.variables
        self._scope.variables = outside.copy()
        for item in items:
            self._assign(loop.target, item)
            if all(map(self._is_met, loop.ifs)):
                yield
        self._scope.variables = outside

    def _is_met(self, condition: ast.expr) -> bool:
        if type(truths := self._truths(condition)) is not bool:
            raise NoPlan("its condition may differ between samples")
        return truths

    def _key(self, node: ast.expr) -> Any:
        if type(key := self.visit(node)) not in (str, int):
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

    def _check_changeable(self, holder: Any) -> None:
        """Raises unless a container that the function built may be changed here."""
        self._check_unconditional()

    def _merged(self, truths: list[bool], first: Any, second: Any) -> Any:
        """Each sample's value from `first` where its condition holds, and else from `second`."""
        if first is second:
            return first
        if sequences.is_sequence(first) and sequences.is_sequence(second):
            return sequences.chosen(truths, first, second)
        rows = zip(truths, atoms(first, self._count), atoms(second, self._count), strict=True)
        return Objects([a if truth else b for truth, a, b in rows])


def python_function(function: Any) -> tuple[types.FunctionType, list[Any]]:
    """Returns the function that a call runs, and what it is bound to. Raises unless it is read."""
    bound = []
    if type(function) is types.MethodType:
        bound = [function.__self__]
        function = function.__func__
    elif method := _special_method(function, "__call__"):
        bound = [function]
        function = method
    if type(function) is not types.FunctionType or not is_read(function):
        raise NoPlan("Stoker has no batched version of this function")
    return function, bound


def _special_method(value: Any, name: str) -> types.FunctionType | None:
    """The method that Python's syntax would call on `value`, if the compiler reads it."""
    method = class_attribute(type(value), name)
    return method if type(method) is types.FunctionType and is_read(method) else None
