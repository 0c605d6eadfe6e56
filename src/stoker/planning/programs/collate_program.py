"""`CollateProgram`, a `collate_fn` as something that can be run on the samples' batched value."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.diagnostics.explanation import Level, Step
from stoker.fetching import collation
from stoker.fetching.padding import PadCollate
from stoker.fetching.sample_loop import SampleLoop
from stoker.planning.patches import library_code
from stoker.planning.programs import extensions, libraries, samples
from stoker.planning.programs.accesses import python_function
from stoker.planning.programs.collate_calls import rule_for
from stoker.planning.programs.collate_loops import CollateEvaluator, settled
from stoker.planning.programs.extensions import Unfinished
from stoker.planning.programs.reads import Reader
from stoker.planning.programs.scopes import Scope, bind, plain_syntax
from stoker.planning.programs.tails import Tail
from stoker.planning.programs.values import (
    ATOMS,
    Ints,
    Local,
    Objects,
    Ragged,
    Samples,
    Stacked,
    Varying,
    each,
    refusal,
)
from stoker.planning.refusals import CHANGED, GiveWay, NoPlan, fallback_reason
from stoker.transport.pool import Pool

#: Returns the value of a few samples, and their number.
Trial = Callable[[], tuple[Any, int]]

# The rules bypass these, or call them, whatever the function itself calls.
_JOINING = ((torch, "stack"), (torch, "cat"), (torch, "tensor"), (np, "stack"))
_COPIED = (dict, list, tuple, torch.Tensor, np.ndarray)


@dataclass(slots=True)
class Collated:
    """A batch, or the `Unfinished` step that makes it."""

    batch: Any

    def finished(self, sample_loop: SampleLoop) -> Any:
        """Returns the batch. A last step is seeded and timed as a `collate_fn` is."""
        if type(self.batch) is not Unfinished:
            return self.batch
        return sample_loop.collate(lambda _: self.batch.finish(), None)


class CollateProgram:
    """Evaluates the longest beginning of a `collate_fn` that it can. The rest runs as written."""

    def __init__(self, collate_fn: Any, is_table: bool, first: Trial) -> None:
        """`first` reads some samples anew. Raises `NoPlan` if nothing would be gained."""
        self._collate_fn = collate_fn
        self._name = collation.describe(collate_fn).what
        #: The function's last statements, if they are run as written.
        self._tail: Tail | None = None
        #: Why the tail, or all of the function, is run as written.
        self.reason = ""
        self._is_opaque = False
        #: Whether all of it is compiled, and it calls a tokenizer.
        self.tokenizes = False
        #: What a library's rule leaves for last.
        self._last_step: str | None = None
        self.is_librarys = extensions.rule_for(_unwrapped(collate_fn)[0]) is not None
        # Nothing is gained by only handing on the very objects that the dataset holds.
        value, count = first()
        fields = _fields(value)
        self._needs_gain = not is_table and {Objects}.issuperset(map(type, fields))
        #: The bytes of one sample's tensors and arrays.
        self.sample_bytes = sum(f.stack.nbytes for f in fields if isinstance(f, Stacked)) // count
        try:
            self._choose(first)
        except NoPlan as refused:
            if not (is_table and samples.are_copies_exact(value)):
                raise
            self.reason = str(refused)
            self._is_opaque = True

    @property
    def level(self) -> Level:
        return "partial" if self.reason or self._last_step else "full"

    @property
    def key(self) -> Hashable:
        """A value that is equal for programs that need not be checked again."""
        return id(self._collate_fn), self.level

    def steps(self) -> list[Step]:
        """Returns its lines for `explain()`."""
        if self._is_opaque:
            return [Step(self._name, f"as written ({self.reason})")]
        steps = [Step(self._name, "run on a batch at a time")]
        if self._tail is not None:
            steps.append(Step(f"  from line {self._tail.line}", f"as written ({self.reason})"))
        if self._last_step is not None:
            steps.append(Step(f"  {self._last_step}", "as written"))
        return steps

    def run(self, value: Any, count: int, pool: Pool) -> Collated:
        """Collates the samples that `value` stands for. It has no effect, and may raise."""
        if self._is_opaque:
            if not samples.are_copies_exact(value):
                raise GiveWay(CHANGED)
            finish = functools.partial(self._collate_fn, samples.copies(value, count))
            return Collated(Unfinished(self._name, finish))
        batch, _ = self._evaluate(value, count, pool, self._tail)
        if type(batch) is Unfinished and self.level == "full":
            raise GiveWay(CHANGED)
        return Collated(batch)

    def _choose(self, first: Trial) -> None:
        """Finds the longest beginning of the function that can be evaluated."""
        try:
            batch, evaluator = self._evaluate(*first(), Pool(), None)
            self._last_step = batch.what if type(batch) is Unfinished else None
            self.tokenizes = evaluator.tokenizes
        except NoPlan as refused:
            function = _unwrapped(self._collate_fn)[0]
            for tail in (
                Tail.all_of(python_function(function, Reader())[0]) if _is_read(function) else ()
            ):
                try:
                    _, evaluator = self._evaluate(*first(), Pool(), tail)
                except NoPlan:
                    continue
                if evaluator.saves_work:
                    self._tail = tail
                    self.reason = str(refused)
                    return
            raise
        if self._needs_gain and (type(self._collate_fn) is PadCollate or not evaluator.saves_work):
            raise NoPlan(f"{self._name} is as quick for the samples as they are stored")

    def _evaluate(
        self, value: Any, count: int, pool: Pool, tail: Tail | None
    ) -> tuple[Any, CollateEvaluator]:
        function, arguments, keywords = _unwrapped(self._collate_fn)
        arguments.append(Samples(value))
        library_code(_JOINING)
        if (rule := rule_for(function)) is not None:
            evaluator = CollateEvaluator(count, pool, Reader())
            try:
                return evaluator.run_rule(rule, arguments, keywords), evaluator
            except Exception as error:
                raise NoPlan(f"{self._name}: {fallback_reason(error)}") from error
        if not _is_read(function):
            raise NoPlan(f"Stoker has no batched version of {self._name}")
        function, bound = python_function(function, reader := Reader())
        libraries.bypassed_by(function.__code__)  # Raises if any of it has been replaced.
        scope = Scope(function, bind(function, bound + arguments, keywords, reader))
        evaluator = CollateEvaluator(count, pool, reader)
        reals = _Reals(evaluator, count)
        if tail is None:
            result = evaluator.run(scope, plain_syntax(function))
            if evaluator.unfinished is not None and result is not evaluator.unfinished:
                raise NoPlan(f"{evaluator.unfinished.what} is compiled as its last step")
            return result if evaluator.unfinished else reals.of(result), evaluator
        if evaluator.run(scope, tail.head_of(function)) is not Tail.REACHED or evaluator.unfinished:
            raise NoPlan("it ends before the part that is run as written")
        if not evaluator.lost.isdisjoint(tail.names) or tail.inputs - scope.variables.keys():
            raise NoPlan("it uses a variable whose value is not known")
        variables = {n: reals.of(v) for n, v in scope.variables.items() if n in tail.names}
        return Unfinished(self._name, tail.with_variables(function, variables)), evaluator


class _Reals:
    """Makes the objects that the function itself would have, where their identities are known."""

    def __init__(self, evaluator: CollateEvaluator, count: int) -> None:
        self._evaluator = evaluator
        self._count = count
        self._made: dict[int, Any] = {}

    def of(self, value: Any) -> Any:
        value = settled(value)
        if not isinstance(value, Varying):
            is_own = id(value) in self._evaluator.made
            if self._evaluator.has_copies and type(value) in _COPIED and not is_own:
                raise NoPlan("it hands on a part of one sample")
            return value
        if id(value) not in self._made:
            self._made[id(value)] = self._new(value)
        return self._made[id(value)]

    def _new(self, value: Any) -> Any:
        if type(value) is Local and type(value.members) is dict and value.first is None:
            return {key: self.of(member) for key, member in value.members.items()}
        if type(value) is Local and type(value.members) is not dict:
            return type(value.members)(map(self.of, value.members))
        if type(value) is not Samples:
            raise refusal(value)
        items = value.value
        is_lists = type(items) is Ragged and items.kind is list and not self._evaluator.has_copies
        if not (is_lists or type(items) in (Objects, Ints, *ATOMS)):
            raise NoPlan("it hands on a tensor or a container for each sample")
        return value.kind(each(items, self._count))


def _unwrapped(function: Any) -> tuple[Any, list[Any], dict[str, Any]]:
    """The function inside a `functools.partial`, and the arguments that it is given."""
    if type(function) is functools.partial:
        return function.func, list(function.args), dict(function.keywords)
    return function, [], {}


def _is_read(function: Any) -> bool:
    try:
        python_function(function, Reader())
    except NoPlan:
        return False
    return True


def _fields(value: Any) -> list[Any]:
    """The values in the containers that a sample was built of."""
    if type(value) is not Local:
        return [value]
    members = value.members.values() if type(value.members) is dict else value.members
    return [each for member in members for each in _fields(member)]
