"""The evaluator's loops over the samples in a `collate_fn`, whose bodies are run once.

That is exact if no turn depends on another. So a turn cannot read a variable that an earlier one
set. Of what was made before the loop, it can only append one item to an empty list, and fill its
own row of an array.
"""

import ast
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker.planning.programs import calls, indexing, samples, sequences, whole_batch
from stoker.planning.programs.collate_calls import DEPENDENT, BatchCallEvaluator
from stoker.planning.programs.evaluator import Outcome, unpack
from stoker.planning.programs.values import (
    DictView,
    Ints,
    Local,
    Objects,
    Samples,
    atoms,
    refusal,
)
from stoker.planning.refusals import NoPlan


class CollateEvaluator(BatchCallEvaluator):
    """Runs a `collate_fn` for one batch."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        #: Each sample's place in the batch, as `enumerate` and `range` give it.
        self._position = Ints(np.arange(self._count), self._count)
        #: The variables whose last value from a loop is not known.
        self.lost: set[str] = set()
        #: In a loop: the lists and dicts from before it, and what is appended to them, by id.
        self._outer: dict[int, Local] = {}
        self._appended: dict[int, Any] = {}
        #: The function's own arrays that this loop has written to, and in which way.
        self._written_arrays: dict[int, tuple[int, bool]] = {}
        self._is_target = False

    def _on_Name(self, node: ast.Name) -> Any:
        value = settled(super()._on_Name(node))
        if self._is_per_sample and self.made and not self._is_target:
            read = {self.made[id(each)][1] for each in _within(value) if id(each) in self.made}
            if not read.isdisjoint(self._written_arrays):
                raise NoPlan(DEPENDENT)
            self._read_arrays |= read
        return value

    def _subscript(self, container: Any, key: Any) -> Any:
        if type(container) is not Samples:
            return settled(super()._subscript(container, key))
        if key is self._position:
            return container.value
        if type(key) is not int or key:
            raise NoPlan("only the first sample, and a loop's own, are taken from the batch")
        if type(container.value) is Objects:
            return container.value.items[0]
        self.has_copies = True
        return samples.copies(samples.taken(container.value, np.zeros(1, np.int64)), 1)[0]

    def _iterable(self, node: ast.expr) -> Any:
        match node:
            case ast.Call(func=ast.Name(id="zip" | "enumerate" | "map" | "range") as name):
                function = self.visit(name)
                if function is range:
                    is_batch = (steps := self.visit(node)) == range(self._count)
                    return (
                        Samples(self._position) if is_batch and not self._is_per_sample else steps
                    )
                if function is zip and self._keywords(node).keys() <= {"strict"}:
                    return self._zipped(node.args)
                if function is enumerate and len(node.args) == 1 and not node.keywords:
                    return self._enumerated(self._iterable(node.args[0]))
                if function is map and len(node.args) == 2 and not node.keywords:
                    return self._on_ListComp(_as_comprehension(node))
        return super()._iterable(node)

    def _zipped(self, nodes: list[ast.expr]) -> Any:
        if len(nodes) == 1 and type(nodes[0]) is ast.Starred:
            if type(rows := self._iterable(nodes[0].value)) is not Samples:
                raise refusal(rows)
            if type(rows.value) is Objects and len(rows.value.items[0]) > 64:
                raise NoPlan("its samples have too many fields")
            return Local(tuple(Samples(field, tuple) for field in unpack(rows.value)))
        columns = list(map(self._iterable, nodes))
        if set(map(type, columns)) == {Samples}:
            return Samples(Local(tuple(column.value for column in columns)))
        return Local(list(map(Local, zip(*map(self._items, columns), strict=True))))

    def _enumerated(self, source: Any) -> Any:
        if type(source) is Samples:
            return Samples(Local((self._position, source.value)))
        return Local(list(map(Local, enumerate(self._items(source)))))

    def _collected(self, kind: type, source: Any) -> Any:
        if type(source) is Samples:
            return Samples(source.value, kind)
        return super()._collected(kind, source)

    def _listed(self, node: ast.ListComp | ast.GeneratorExp, source: Any) -> Any:
        if type(source) is not Samples:
            return super()._listed(node, source)
        loop, *others = node.generators
        if others or loop.is_async:
            raise NoPlan("only one loop is compiled")
        return Samples(self._for_each_sample(loop.target, source, node.elt, loop.ifs))

    def _for_each_sample(
        self, target: ast.expr, source: Samples, result: ast.expr, conditions: list[ast.expr]
    ) -> Any:
        outside = self._scope.variables
        self._scope.variables = outside.copy()
        with self._turn():
            self._assign(target, source.value)
            for truths in map(self._truths, conditions):
                if not (truths if type(truths) is bool else all(truths.items)):
                    raise NoPlan("it leaves out a sample")
            value = self._separate(self.visit(result))
        self._scope.variables = outside
        return value

    def _run_loop(self, node: ast.For, source: Any) -> Outcome:
        if type(source) is not Samples:
            return super()._run_loop(node, source)
        names = _assigned_in(node)  # Raises for items that would be made between the turns.
        self.lost |= names
        with self._turn():
            self._forget(names)
            self._assign(node.target, source.value)
            if self._block(node.body):
                raise NoPlan(DEPENDENT)
            self._forget(names)
        return self._block(node.orelse)

    def _forget(self, names: frozenset[str]) -> None:
        for name in names:
            self._scope.variables.pop(name, None)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Marks code that is run once, and that stands for each sample's turn of a loop."""
        if self._is_conditional or self._is_per_sample:
            raise NoPlan("a loop over the samples inside another is not compiled")
        held = (each for value in self._scope.variables.values() for each in _within(value))
        self._outer = {
            id(e): e for e in held if type(e) is Local and type(e.members) in (list, dict)
        }
        # Until the loop ends, nothing can be read from a list that it may fill.
        empty = [holder for holder in self._outer.values() if holder.members == []]
        for holder in empty:
            holder.members = None
        self._is_per_sample = True
        yield
        self._is_per_sample = False
        for holder in empty:
            is_filled = id(holder) in self._appended
            holder.members = Samples(self._appended.pop(id(holder))) if is_filled else []
        self._outer = {}
        self._written_arrays = {}

    def _separate(self, value: Any) -> Any:
        """Returns a turn's value, if it has no list or dict that all the turns share."""
        if any(id(each) in self._outer for each in _within(value)):
            raise NoPlan(DEPENDENT)
        return value

    def _check_changeable(self, holder: Any) -> None:
        super()._check_changeable(holder)
        if self._is_per_sample and (id(holder) in self._outer or self.has_copies):
            raise NoPlan(DEPENDENT)

    def _call_method(self, node: ast.Call, owner: Any, name: str) -> Any:
        if name == "sort" and type(owner) is Samples and owner.kind is list and not node.args:
            owner.value = self._sorted(node, owner)
            return None
        is_filling = type(owner) is Local and owner.members is None and not node.keywords
        if name != "append" or not is_filling:
            return super()._call_method(node, owner, name)
        self._check_unconditional()
        (value,) = self._spread(node.args)
        if id(owner) in self._appended:
            raise NoPlan("it appends more than one item for each sample")
        self._appended[id(owner)] = self._separate(value)
        return None

    def _call(self, node: ast.Call, function: Any) -> Any:
        if function is not sorted or len(node.args) != 1:
            return super()._call(node, function)
        if type(source := self._iterable(node.args[0])) is not Samples:
            raise refusal(source)
        return Samples(self._sorted(node, source))

    def _sorted(self, node: ast.Call, source: Samples) -> Any:
        """The samples' value, in the order that the keywords of `sort` or `sorted` ask for."""
        self._check_unconditional()
        options = {keyword.arg: keyword.value for keyword in node.keywords}
        is_reversed = "reverse" in options and self.visit(options.pop("reverse"))
        keys = source.value
        match options.pop("key", None):
            case ast.Lambda(args=ast.arguments(args=[name], posonlyargs=[], kwonlyargs=[])) as key:
                keys = self._for_each_sample(ast.Name(name.arg), source, key.body, [])
            case ast.expr() as key:
                if self.visit(key) is not len:
                    raise NoPlan("its key is compiled if it is a lambda or len")
                keys = calls.length(self._count, keys)
        if options or type(is_reversed) is not bool or self._is_per_sample:
            raise NoPlan("its options are not compiled")
        numbers = atoms(keys, self._count)
        order = sorted(range(self._count), key=numbers.__getitem__, reverse=is_reversed)
        self.has_copies |= type(source.value) is not Objects
        return samples.taken(source.value, np.array(order))

    def _assign(self, target: ast.expr, value: Any) -> None:
        if not (self._is_per_sample and type(target) is ast.Subscript):
            return super()._assign(target, value)
        nodes = [target.slice]
        root = target.value
        if (
            type(root) is ast.Subscript
            and self.visit(root.slice) is self._position
            and whole_batch.is_array(self._target(root.value))
        ):
            nodes.insert(0, root.slice)
            root = root.value
        if not whole_batch.is_array(holder := self._target(root)):
            return self._store(holder, target.slice, self._separate(value))
        keys = [part for node in nodes for part in indexing.parts_of(self.visit(node))]
        by_column = keys[0] is not self._position
        position, *others = reversed(keys) if by_column else keys
        if position is not self._position or len(others) > 1 or None in others:
            raise NoPlan("a loop is compiled if it fills each sample's row of a new tensor")
        self._check_writable(holder)
        way = id(holder), by_column  # In another way, one sample's row could be another's.
        if self._written_arrays.setdefault(self.made[id(holder)][1], way) != way:
            raise NoPlan(DEPENDENT)
        key = others[0] if others else None
        whole_batch.fill_rows(holder, key, value, self._count, by_column=by_column)
        self.saves_work |= sequences.is_sequence(value)
        return None

    def _target(self, node: ast.expr) -> Any:
        """The value that a store goes to. Looking it up in dicts does not count as reading it."""
        inner = node
        while type(inner) is ast.Subscript and type(inner.slice) is ast.Constant:
            inner = inner.value
        self._is_target = type(inner) is ast.Name
        value = self.visit(node)
        self._is_target = False
        return value


def settled(value: Any) -> Any:
    """Returns the `Samples` that a list has become by being filled in a loop, or else the value."""
    return value.members if type(value) is Local and type(value.members) is Samples else value


def _within(value: Any) -> Iterator[Any]:
    """Yields a value, and all that is in the containers which the function built."""
    yield value
    members: Any = value.members if type(value) is Local else None
    members = value.mapping if type(value) is DictView and value.is_local else members
    if type(members) in (list, tuple, dict):
        for member in members.values() if type(members) is dict else members:
            yield from _within(member)


@functools.lru_cache(maxsize=256)
def _assigned_in(loop: ast.For) -> frozenset[str]:
    for node in ast.walk(loop.iter):
        if type(node) is ast.GeneratorExp or getattr(node, "id", None) == "map":
            raise NoPlan("a loop over a generator is not compiled")
    names = (node for node in ast.walk(loop) if type(node) is ast.Name)
    return frozenset(name.id for name in names if type(name.ctx) is not ast.Load)


@functools.lru_cache(maxsize=256)
def _as_comprehension(call: ast.Call) -> ast.ListComp:
    """`map(function, source)` as `[function(item) for item in source]`."""
    function, source = call.args
    loop = ast.comprehension(ast.Name(".item", ast.Store()), source, [], 0)
    made = ast.ListComp(ast.Call(function, [ast.Name(".item", ast.Load())], []), [loop])
    return ast.fix_missing_locations(ast.copy_location(made, call))
