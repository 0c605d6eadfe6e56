"""`Cache`: one loader's store and its counts. `Inventory`: the objects that a dataset holds."""

import collections
import contextlib
import functools
import itertools
import operator
import os
from types import FunctionType
from typing import Any

from stoker.diagnostics.stats import CacheUse
from stoker.fetching.config import FetchSpec
from stoker.fetching.report import WorkerReport
from stoker.objects.datasets import innermost
from stoker.planning.attributes import instance_dict, module_of
from stoker.planning.caching.sharing import open_store
from stoker.planning.caching.store import MIN_BYTES
from stoker.planning.caching.summaries import DATA, is_atom, outline
from stoker.planning.calls.survey import Survey, cached_function
from stoker.planning.reading import is_read_module

# A sample may be made from several files, such as the frames of a clip.
_KEYS_A_SAMPLE = 16
_MIN_KEYS = 4096
_UNKNOWN_LENGTH = 1 << 20


class Cache:
    """Lasts from epoch to epoch in the main process. Each worker's copy has the same store."""

    def __init__(self, budget: int, spec: FetchSpec) -> None:
        self.budget = budget
        # A stream's length may cost a pass over it.
        self.samples = 0 if spec.is_stream else operator.length_hint(spec.dataset)
        keys = max(_KEYS_A_SAMPLE * (self.samples or _UNKNOWN_LENGTH), _MIN_KEYS)
        try:
            self.store = open_store(max(budget, MIN_BYTES), keys, type(spec.dataset).__qualname__)
        except (OSError, OverflowError) as error:
            raise ValueError(f"cannot map cache={budget:,} bytes: {error}") from error
        #: Tells apart ranks whose datasets give other samples for the same index.
        self.salt = outline(list(map(instance_dict, Inventory(spec).instances)))
        #: Stands for objects that cannot be compared, such as connections, until one is replaced.
        self.generation = b""
        self._uncompared: list[Any] = []
        #: The names of the `@cached` functions that the dataset is seen to reach.
        self.declared: list[str] = []
        #: What each read was of, its entry's size, and for a hit the seconds that it saved.
        self._uses: collections.deque[tuple[str, int, float | None]] = collections.deque()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_uncompared": [], "_uses": collections.deque()}

    def begin_epoch(self, inventory: "Inventory") -> None:
        """Starts a new generation if any of the dataset's library objects is a new one."""
        found = inventory.library_objects
        if not self.generation or [*map(id, found)] != [*map(id, self._uncompared)]:
            self.generation = os.urandom(16)
        self._uncompared = found
        functions = filter(None, map(cached_function, inventory.survey.objects))
        self.declared = [getattr(each, "__qualname__", repr(each)) for each in functions]

    def count_hit(self, what: str, size: int, saved_seconds: float) -> None:
        """Counts a read that the store answered with an entry of `size` bytes."""
        self._uses.append((what, size, saved_seconds))

    def count_miss(self, what: str, size: int) -> None:
        """Counts work that was done, and whose result needs `size` bytes."""
        self._uses.append((what, size, None))

    def add_to_report(self, report: WorkerReport) -> None:
        """Moves what has been counted into a batch's report."""
        if not self._uses:
            return
        uses = []
        with contextlib.suppress(IndexError):  # Other threads take from it too.
            while True:
                uses.append(self._uses.popleft())
        needs: dict[str, int] = {}
        for what, size, _ in uses:
            needs[what] = needs.get(what, 0) + size
        saved = [seconds for _, _, seconds in uses if seconds is not None]
        misses = len(uses) - len(saved)
        report["cache_use"] = CacheUse(len(saved), misses, sum(saved), needs, self.store.used)


class Inventory:
    """The objects that a dataset and its `collate_fn` can reach, in the same order everywhere."""

    def __init__(self, spec: FetchSpec) -> None:
        self.survey = Survey([spec.dataset, spec.collate_fn])
        found = itertools.chain(innermost(spec.dataset), self.survey.objects)
        self._objects = {id(each): each for each in found}

    @property
    def instances(self) -> list[Any]:
        """The instances of classes whose code is read, such as the datasets."""
        return [each for each in self._objects.values() if is_read_module(module_of(each))]

    @property
    def library_objects(self) -> list[Any]:
        """The objects that are neither those, nor data, nor code."""
        return [
            each
            for each in self._objects.values()
            if not (is_read_module(module_of(each)) or callable(each) or is_atom(each))
            and type(each) not in DATA
        ]

    @functools.cached_property
    def ordinals(self) -> dict[int, int]:
        """By an object's `id`, how many of its type, or with its code, come before it."""
        counters: dict[Any, Any] = collections.defaultdict(itertools.count)
        return {
            key: next(counters[each.__code__ if type(each) is FunctionType else type(each)])
            for key, each in self._objects.items()
        }
