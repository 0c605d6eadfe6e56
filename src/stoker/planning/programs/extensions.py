"""The way to the rules for Hugging Face's libraries, which load when their objects are met."""

import contextlib
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from stoker.planning.attributes import module_of
from stoker.planning.programs.values import Operation, Varying

#: Set while a plan is tried out. A rule that changes its library's state adds the way back.
TRIAL: ContextVar[contextlib.ExitStack | None] = ContextVar("trial", default=None)


@dataclass(slots=True, eq=False)
class Rule:
    """A library's operation, which checks its own keywords."""

    operation: Operation
    #: Whether most of its time goes to a tokenizer, which batching does not make quicker.
    tokenizes: bool = False

    def __call__(self, count: int, /, *arguments: Any, **keywords: Any) -> Any:
        return self.operation(count, *arguments, **keywords)


@dataclass(slots=True, eq=False)
class Unfinished(Varying):
    """A batch whose last step may have effects, and so waits until nothing can be refused."""

    #: For `explain()`.
    what: str
    finish: Callable[[], Any]


@contextlib.contextmanager
def trial() -> Iterator[None]:
    """Marks evaluation that torch would not have done, and which must leave no trace."""
    with contextlib.ExitStack() as undo:
        undo.callback(TRIAL.reset, TRIAL.set(undo))
        yield


def is_table(value: Any) -> bool:
    """Returns whether a value is a `datasets.Dataset`, and of no subclass."""
    return module_of(value) == "datasets.arrow_dataset" and type(value).__name__ == "Dataset"


def rows_of(table: Any, places: Any, *, together: bool) -> Any:
    """Returns each `table[place]`, or if they are read `together` what `__getitems__` gives."""
    from stoker.planning.text import arrow

    return arrow.rows(table, places, together=together)


def as_dict(value: Any) -> dict[str, Any] | None:
    """Returns the dict in a `BatchEncoding`, which has its items, and None for anything else."""
    if module_of(value) != "transformers.tokenization_utils_base":
        return None
    from stoker.planning.text import padding

    return value.data if type(value) is padding.encoding_class() else None


def rule_for(function: Any) -> Rule | None:
    """Returns the rule for one of transformers' functions, methods or callable objects."""
    owner: Any = function.__self__ if type(function) is types.MethodType else function
    is_function = type(owner) is types.FunctionType
    module = str(owner.__globals__.get("__name__")) if is_function else module_of(owner)
    if not module.startswith("transformers."):
        return None
    from stoker.planning.text import rules

    return rules.rule_for(function)


def is_token_attribute(owner: Any, name: str) -> bool:
    """Returns whether `owner.name` is a tokenizer's special token or its id, and safe to read."""
    if not name.endswith(("_token", "_token_id")) or not module_of(owner).startswith(
        "transformers."
    ):
        return False
    from stoker.planning.text import libraries

    return libraries.has_token(owner, name)
