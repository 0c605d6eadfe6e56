"""Evaluating calls, attributes and subscripts, which reach beyond the function's own syntax."""

import abc
import ast
import types
from typing import Any

import torch

from stoker.planning.attributes import Property, attribute, class_attribute, stored_attribute
from stoker.planning.programs import (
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
from stoker.planning.programs.expressions import ExpressionEvaluator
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
from stoker.planning.source import NoPlan

# Modules whose attributes are watched as library code, so that a snapshot need not hold them.
_MODULES = ("torch", "numpy", "os", "posixpath", "ntpath", "pathlib", "PIL", "PIL.Image")
_GATHERED = (torch.Tensor, *indexing.ARRAYS)
_VIEWS = ("items", "keys", "values")
_QUESTIONS = (calls.length, calls.is_instance, sequences.size)


class AccessEvaluator(ExpressionEvaluator):
    """Finds the operation for a call, an attribute or a subscript, or the code to step into."""

    #: The last call that made a tensor in memory of its own.
    _allocating_call: ast.Call | None = None

    @abc.abstractmethod
    def _inline(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Runs the body of a Python function, and returns its result."""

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
            if type(key) is str and (items := extensions.as_dict(container)) is not None:
                self.fits_snapshot = False
                return items[key]
            if extensions.is_table(container):
                self.fits_snapshot = False
                self.uses_extensions = True
                return extensions.rows_of(container, indexing.positions(key), together=False)
            if method := _special_method(container, "__getitem__"):
                return self._inline(method, [container, key], {})
        return indexing.subscript(container, key, self._count, self._pool)

    def _on_Attribute(self, node: ast.Attribute) -> Any:
        return self._attribute(self.visit(node.value), node.attr)

    def _on_Call(self, node: ast.Call) -> Any:
        if node.func in self._fixed or not isinstance(node.func, ast.Attribute):
            function = self.visit(node.func)
        elif calls.has_compiled_methods(owner := self.visit(node.func.value)):
            return self._call_method(node, owner, node.func.attr)
        elif node.func.attr in _VIEWS and (items := extensions.as_dict(owner)) is not None:
            self.fits_snapshot = False
            return self._call_method(node, items, node.func.attr)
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
        self.uses_sequences |= type(result) is Ragged
        if type(result) in (DictView, Local) and Objects in map(type, arguments):
            self.fits_snapshot = False  # Another batch's dicts may have other keys.
        self.uses_extensions |= type(operation) is extensions.Rule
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

    def _check_changeable(self, holder: Any) -> None:
        """Raises unless a container that the function built may be changed here."""
        self._check_unconditional()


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
