"""The evaluator's calls and operators in a `collate_fn`: on `Samples`, and on whole batches."""

import ast
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.fetching.padding import PadCollate
from stoker.planning.patches import is_original_at
from stoker.planning.programs import calls, extensions, samples, sequences, whole_batch
from stoker.planning.programs.evaluator import Evaluator
from stoker.planning.programs.values import (
    Local,
    Objects,
    Operation,
    Ragged,
    Samples,
    Stacked,
    Varying,
)
from stoker.planning.programs.whole_batch import NotWhole, is_array
from stoker.planning.refusals import NoPlan

_ON_SAMPLES = {
    id(function): operation
    for function, operation in (
        *((getattr(*at), op) for at, op in samples.FUNCTIONS_AT.items() if is_original_at(*at)),
        *samples.OTHER_FUNCTIONS,
    )
}
DEPENDENT = "one sample's turn of the loop may depend on another's"
_REDUCTIONS = set(map(id, (max, min, sum, any, all)))
_PAD_METHODS = dict(vars(PadCollate))


def rule_for(function: Any) -> Operation | None:
    """Returns the operation for a function that is given `Samples`, if there is one."""
    if type(function) is PadCollate and vars(PadCollate).items() >= _PAD_METHODS.items():
        return functools.partial(samples.pad_collate, function)
    return _ON_SAMPLES.get(id(function)) or extensions.rule_for(function)


def _saves_work(rule: Operation, value: Any, result: Any) -> bool:
    """Whether a rule has done at once what the function does for each sample's sequence."""
    if rule in (samples.stack, samples.default_collate):
        return type(value) is not Objects
    is_collator = type(rule) in (extensions.Rule, functools.partial)
    return is_collator or (sequences.is_sequence(value) and is_array(result))


class BatchCallEvaluator(Evaluator):
    """Evaluates the parts of a `collate_fn` that are outside any loop over the samples."""

    #: Whether it is in a loop over the samples.
    _is_per_sample = False
    #: Whether it is in the argument of `any` or `all`, which may not reach every item.
    _may_stop_early = False
    _has_checked_operators = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        #: The arrays and mappings that it made, by id. Each has the first that it may be a view of.
        self.made: dict[int, tuple[Any, int]] = {}
        #: The first arrays of those that a loop over the samples has read.
        self._read_arrays: set[int] = set()
        #: Whether it has padded or converted sequences, which is what is quicker for a batch.
        self.saves_work = False
        #: Whether it has called a tokenizer.
        self.tokenizes = False
        #: Whether it has taken a sample out of the batch as a copy.
        self.has_copies = False
        #: A library's collation whose last step is still to be run.
        self.unfinished: extensions.Unfinished | None = None

    def run_rule(self, rule: Operation, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Returns the result of an operation whose first argument is `Samples`."""
        self.tokenizes |= type(rule) is extensions.Rule and rule.tokenizes
        result = rule(self._count, *arguments, **keywords)
        if type(result) is extensions.Unfinished:
            self._check_unconditional()
            if self._is_per_sample or self.unfinished:
                raise NoPlan("it is compiled where its result is the batch")
            self.unfinished = result
        self.saves_work = self.saves_work or _saves_work(rule, arguments[0].value, result)
        return self._noted(result, [])

    def _call(self, node: ast.Call, function: Any) -> Any:
        rule = rule_for(function)
        is_pure = id(function) in whole_batch.FUNCTIONS
        if rule is None and not is_pure:
            return super()._call(node, function)
        is_reduction = len(node.args) == 1 and id(function) in _REDUCTIONS
        outer = self._may_stop_early
        self._may_stop_early |= function is any or function is all
        arguments = [self._iterable(node.args[0])] if is_reduction else self._spread(node.args)
        self._may_stop_early = outer
        keywords = self._keywords(node)
        if rule is not None and arguments and type(arguments[0]) is Samples:
            return self.run_rule(rule, arguments, keywords)
        operation = calls.operation_for(function)
        if is_pure and (not self._is_per_sample or operation is None or is_reduction):
            try:
                return self._call_really(function, arguments, keywords)
            except NotWhole:
                if operation is None:
                    raise
        if operation is None or (type(operation) is extensions.Rule and not self._is_per_sample):
            raise NoPlan("it is compiled for a list over the samples")
        return self._apply(node, operation, arguments, keywords)

    def _apply(
        self, node: ast.Call, operation: Operation, arguments: list[Any], keywords: dict[str, Any]
    ) -> Any:
        self.tokenizes |= type(operation) is extensions.Rule and operation.tokenizes
        return self._single(super()._apply(node, operation, arguments, keywords))

    def _single(self, value: Any) -> Any:
        """Returns a result, unless a copy for each sample would stand for one object."""
        if not self._is_per_sample and isinstance(value, Ragged | Stacked):
            raise NoPlan("it is compiled in a loop over the samples")
        return value

    def _check_unconditional(self) -> None:
        super()._check_unconditional()
        if self._may_stop_early:
            raise NoPlan("`any` or `all` may stop before it")

    def _call_method(self, node: ast.Call, owner: Any, name: str) -> Any:
        if not is_array(owner) or name not in whole_batch.METHODS:
            return super()._call_method(node, owner, name)
        arguments = self._spread(node.args)
        method = whole_batch.method(owner, name, arguments)
        if name in whole_batch.IN_PLACE:
            self._check_own(owner)
        return self._call_really(method, [owner, *arguments], self._keywords(node))

    def _call_really(
        self, function: Callable[..., Any], arguments: list[Any], keywords: dict[str, Any]
    ) -> Any:
        """Calls a function that has no effect. Raises `NotWhole` first if it cannot."""
        arrays: list[Any] = []
        arguments = [whole_batch.real(each, self._count, arrays) for each in arguments]
        keywords = {k: whole_batch.real(each, self._count, arrays) for k, each in keywords.items()}
        whole_batch.check_call(function, arguments, keywords)
        if arrays and not self._has_checked_operators:
            whole_batch.check_operators()
            self._has_checked_operators = True
        is_new = getattr(function, "__name__", "") in whole_batch.ALLOCATING
        return self._noted(function(*arguments, **keywords), [] if is_new else arrays)

    def _noted(self, result: Any, sources: list[Any]) -> Any:
        """Records a result as the function's own, unless it may be a view of something else."""
        is_own = not sources or id(sources[0]) in self.made
        is_own &= not any(result is source for source in sources[1:])  # As `max` may give.
        if is_own and not self._is_per_sample and not isinstance(result, Varying | int | float):
            self.made[id(result)] = result, self.made[id(sources[0])][1] if sources else id(result)
        return result

    def _is_whole(self, *operands: Any) -> bool:
        """Whether an operator works on the whole batch's arrays, and on nothing that varies."""
        kinds = set(map(type, operands))
        has_array = not kinds.isdisjoint((torch.Tensor, np.ndarray, torch.Size))
        return has_array and not any(isinstance(each, Varying) for each in operands)

    def _combine(self, symbol: ast.operator, left: Any, right: Any) -> Any:
        if self._is_whole(left, right) and type(symbol) in whole_batch.OPERATORS:
            return self._call_really(whole_batch.OPERATORS[type(symbol)], [left, right], {})
        return self._single(super()._combine(symbol, left, right))

    def _compare(self, symbol: ast.cmpop, left: Any, right: Any) -> Any:
        if self._is_whole(left, right) and type(symbol) in whole_batch.OPERATORS:
            return self._call_really(whole_batch.OPERATORS[type(symbol)], [left, right], {})
        return super()._compare(symbol, left, right)

    def _negated(self, symbol: ast.unaryop, value: Any) -> Any:
        if self._is_whole(value) and type(symbol) in whole_batch.OPERATORS:
            return self._call_really(whole_batch.OPERATORS[type(symbol)], [value], {})
        return super()._negated(symbol, value)

    def _attribute(self, owner: Any, name: str) -> Any:
        if name in whole_batch.ATTRIBUTES and is_array(owner):
            return getattr(owner, name)
        return super()._attribute(owner, name)

    def _subscript(self, container: Any, key: Any) -> Any:
        parts = key.members if type(key) is Local else [key]
        if self._is_whole(container, *parts):
            return self._call_really(lambda whole, index: whole[index], [container, key], {})
        return self._single(super()._subscript(container, key))

    def _store(self, holder: Any, key: ast.expr, value: Any) -> None:
        if not is_array(holder):
            return super()._store(holder, key, value)
        self._check_own(holder)
        self._call_really(type(holder).__setitem__, [holder, self.visit(key), value], {})
        return None

    def _check_own(self, array: Any) -> None:
        """Raises unless the whole of an array may be written to here."""
        if self._is_per_sample:
            raise NoPlan(DEPENDENT)
        self._check_writable(array)

    def _check_writable(self, array: Any) -> None:
        self._check_unconditional()
        if id(array) not in self.made:
            raise NoPlan("it changes something outside the function")
        if self.made[id(array)][1] in self._read_arrays:
            raise NoPlan(DEPENDENT)
