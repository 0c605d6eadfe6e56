"""Evaluating calls, attributes and subscripts, which reach beyond the function's own syntax."""

import abc
import ast
import types
from typing import Any

import torch

from stoker.planning.attributes import Property, attribute, stored_attribute, super_attribute
from stoker.planning.patches import LibraryCode
from stoker.planning.programs import (
    calls,
    extensions,
    frames,
    hdf5,
    indexing,
    libraries,
    memmaps,
    pictures,
    rows,
    sequences,
    text,
)
from stoker.planning.programs.expressions import ExpressionEvaluator
from stoker.planning.programs.reads import Reader, special_method
from stoker.planning.programs.values import (
    ATOMS,
    DictView,
    Local,
    Objects,
    Operation,
    Ragged,
    Varying,
    refusal,
)
from stoker.planning.reading import is_read
from stoker.planning.refusals import NoPlan

_GATHERED = (torch.Tensor, *indexing.ARRAYS)
_VIEWS = ("items", "keys", "values")
_QUESTIONS = (calls.length, calls.is_instance, sequences.size)


class AccessEvaluator(ExpressionEvaluator):
    """Finds the operation for a call, an attribute or a subscript, or the code to step into."""

    #: The last call that made a tensor in memory of its own.
    _allocating_call: ast.Call | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        #: Each file that was opened and each image that was made of it, in order.
        self.pictures: list[Any] = []

    @abc.abstractmethod
    def _inline(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Runs the body of a Python function, and returns its result."""

    def _on_Subscript(self, node: ast.Subscript) -> Any:
        inner = node.value
        if type(inner) is not ast.Attribute or inner.attr != "shape":
            return self._subscript(self.visit(inner), self.visit(node.slice))
        owner = self.visit(inner.value)
        key = self.visit(node.slice)
        if type(key) is int and isinstance(owner, Varying) and self._run(has_shape, owner):
            self.found.is_complete = False
            return self._run(sequences.shape, owner).members[key]
        return self._subscript(self._attribute(owner, "shape"), key)

    def _subscript(self, container: Any, key: Any) -> Any:
        kind = type(container)
        if kind is Local and container.first is None and type(key) in (int, str):
            return container.members[key]
        if kind not in _GATHERED and kind not in indexing.CONTAINERS:
            if frames.handles(container):
                self._bypass(libraries.of_pandas())
                return self._run(frames.subscript, container, key)
            if hdf5.handles(container):
                self.found.is_complete = False  # A worker would keep the file open.
                return self._run(hdf5.subscript, container, key)
            if type(key) is str and (items := extensions.as_dict(container)) is not None:
                self._use_extension()
                return items[key]
            if extensions.is_table(container):
                self._use_extension()
                return extensions.rows_of(container, indexing.positions(key), together=False)
            if method := self._special_method(container, "__getitem__"):
                return self._inline(method, [container, key], {})
        if kind is torch.Tensor and self._graph is not None and self._graph.is_constant(container):
            return self._run(rows.specialised(container, key), container, key, self._pool)
        return self._run(indexing.subscript, container, key, self._pool)

    def _on_Attribute(self, node: ast.Attribute) -> Any:
        return self._attribute(self.visit(node.value), node.attr)

    def _on_Call(self, node: ast.Call) -> Any:
        if not isinstance(node.func, ast.Attribute):
            function = self.visit(node.func)
        elif calls.has_compiled_methods(owner := self.visit(node.func.value)):
            return self._call_method(node, owner, node.func.attr)
        elif node.func.attr in _VIEWS and (items := extensions.as_dict(owner)) is not None:
            self._use_extension()
            return self._call_method(node, items, node.func.attr)
        else:
            function = self._attribute(owner, node.func.attr)
        return self._call(node, function)

    def _call_method(self, node: ast.Call, owner: Any, name: str) -> Any:
        operation = calls.method_for(name)
        return self._apply(node, operation, [owner, *self._spread(node.args)], self._keywords(node))

    def _call(self, node: ast.Call, function: Any) -> Any:
        if self._graph is not None and not isinstance(function, Varying):
            self._graph.fix(function)
        if operation := calls.operation_for(function):
            if type(operation) is extensions.Rule:
                self._use_extension()
            return self._apply(node, operation, self._spread(node.args), self._keywords(node))
        if function is super or function is tuple or function is list:
            return self._call_class(function, node)
        function, arguments = python_function(function, self._reader)
        return self._inline(function, arguments + self._spread(node.args), self._keywords(node))

    def _keywords(self, node: ast.Call) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            given = {keyword.arg: value} if keyword.arg else self._spread_dict(value)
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
        if operation is calls.length and (method := self._special_method(arguments[0], "__len__")):
            if type(length := self._inline(method, arguments, keywords)) is not int or length < 0:
                raise refusal(length)
            return length
        if operation is frames.drop:
            self._bypass(libraries.of_pandas())
        elif operation is calls.append or operation is calls.pop:
            self._check_changeable(arguments[0])
        elif operation in calls.ALLOCATING:
            self._allocating_call = node
        elif operation in (memmaps.memmap, memmaps.load):
            self.found.is_complete = False
        elif operation in _QUESTIONS and isinstance(arguments[0], Varying):
            self.found.is_complete = False  # Another batch may have another answer.
        result = self._run(operation, *arguments, **keywords)
        if type(result) in (DictView, Local) and Objects in map(type, arguments):
            self.found.is_complete = False  # Another batch's dicts may have other keys.
        if type(result) in (pictures.Pictures, pictures.OpenFiles):
            self._check_unconditional()
            self.pictures.append(result)
        return result

    def _call_class(self, kind: Any, node: ast.Call) -> Any:
        """`super()`, `tuple()` or `list()`."""
        if node.keywords:
            raise NoPlan("its keywords are not compiled")
        if kind is not super:
            (source,) = node.args
            return self._collected(kind, self._iterable(source))
        names = ("__class__", self._scope.function.__code__.co_varnames[0])
        base, this = map(self.visit, node.args or map(ast.Name, names))
        if not any(base is each for each in type(this).__mro__):
            raise NoPlan("super() is compiled in the methods of an instance")
        if self._graph is not None:
            self._graph.fix(base)
        return super(base, this)

    def _collected(self, kind: type, source: Any) -> Any:
        """`tuple(source)` or `list(source)`."""
        if kind is list and type(source) in (Objects, Ragged):
            return self._run(sequences.copied_list, source)
        return Local(kind(self._items(source)))

    def _attribute(self, owner: Any, name: str) -> Any:
        if frames.handles(owner):
            self._bypass(libraries.of_pandas())
            return self._run(frames.attribute, owner, name)
        if (
            type(owner) is Local
            and owner.first is not None
            and not hasattr(type(owner.first), name)
        ):
            return owner.members[name]
        if isinstance(owner, Varying) or type(owner) in ATOMS:
            self.found.is_complete &= type(owner) is not Objects or type(owner.items[0]) in ATOMS
            return self._run(_attribute_of_each, owner, name)
        if extensions.is_token_attribute(owner, name):
            self._use_extension()
            return getattr(owner, name)
        if type(owner) is super and type(owner.__self__) is owner.__self_class__:  # type: ignore[attr-defined]
            value = self._reader.read(super_attribute, owner.__self__, (owner.__thisclass__, name))  # type: ignore[attr-defined]
        else:
            value = self._reader.read(attribute, owner, name)
        if type(value) is not Property:
            return value
        if type(value.getter) is not types.FunctionType or not is_read(value.getter):
            raise NoPlan("Stoker has no batched version of this property")
        return self._inline(value.getter, [value.instance], {})

    def _special_method(self, value: Any, name: str) -> types.FunctionType | None:
        """The method that Python's syntax would call on `value`, if the compiler reads it."""
        if calls.has_compiled_methods(value):
            return None
        method = self._reader.read(special_method, value, name)
        return method if type(method) is types.FunctionType and is_read(method) else None

    def _bypass(self, code: LibraryCode) -> None:
        """Notes library code that the operations stand in for."""
        self.found.codes[code] = None

    def _use_extension(self) -> None:
        """Gives up the graph, as the rules for Hugging Face check their library at each use."""
        self.found.uses_extensions = True
        self.found.is_complete = False
        self._graph = None

    def _check_changeable(self, holder: Any) -> None:
        """Raises unless a container that the function built may be changed here."""
        self._check_unconditional()


def python_function(function: Any, reader: Reader) -> tuple[types.FunctionType, list[Any]]:
    """Returns the function that a call runs, and what it is bound to. Raises unless it is read."""
    bound = []
    if type(function) is types.MethodType:
        bound = [function.__self__]
        function = function.__func__
    elif type(function) is not types.FunctionType and not isinstance(function, Varying):
        bound = [function]
        function = reader.read(special_method, function, "__call__")
    if type(function) is not types.FunctionType or not is_read(function):
        raise NoPlan("Stoker has no batched version of this function")
    return function, bound


def has_shape(count: int, value: Any) -> bool:
    """Returns whether each sample has its own tensor or array."""
    return sequences.has_shape(value)


def _attribute_of_each(count: int, owner: Any, name: str) -> Any:
    """Reads an attribute of each sample's record or path."""
    if type(owner) is Objects and ATOMS.isdisjoint(map(type, owner.items)):
        return Objects([stored_attribute(record, name) for record in owner.items])
    return text.path_attribute(count, owner, name)
