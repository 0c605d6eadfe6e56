"""`BatchPlan`, the plan for a dataset whose `__getitem__` can be run on a batch at a time."""

import copy
import dataclasses
import functools
import itertools
import sys
from collections.abc import Hashable
from operator import length_hint
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import default_collate

from stoker.diagnostics.explanation import Level, Step
from stoker.fetching import collation
from stoker.fetching.config import FetchSpec
from stoker.fetching.fetchers import Fetcher, MapFetcher
from stoker.fetching.sample_loop import SampleLoop
from stoker.objects.datasets import innermost
from stoker.planning.calls import dispatch
from stoker.planning.checks import require_vision
from stoker.planning.patches import combined
from stoker.planning.programs import extensions, frames, hdf5, probes, snapshot
from stoker.planning.programs.assembly import Assembly
from stoker.planning.programs.collate_program import CollateProgram
from stoker.planning.programs.fetcher import BatchFetcher, Compiled
from stoker.planning.programs.program import Program
from stoker.planning.programs.race import Race
from stoker.planning.programs.values import Objects
from stoker.planning.refusals import NoPlan
from stoker.planning.shared_memory import Keep
from stoker.planning.worker_state import WorkerState
from stoker.transport.pool import Pool

if TYPE_CHECKING:
    from stoker.planning.caching.cache import Cache

# For fewer samples than this, the user's own code is as quick: a `__getitem__`, a `collate_fn`,
# the reading of a table, and a library's collator.
_MIN_BATCH = 4
_MIN_COLLATED_BATCH = 8
_MIN_TABLE_BATCH = 2
_MIN_COLLATOR_BATCH = 4
# From this size, a collator's rule gains on a table's or a tokenizer's shortest sequences too.
_SURE_COLLATOR_BATCH = 16
# Beyond this, a step over the whole batch no longer fits in the cache, and costs more than calls.
_MAX_SAMPLE_BYTES = 48 << 10
# An epoch over more data repays planning it anew.
_MAX_KEPT_BYTES = 64 << 20


class BatchPlan:
    """Stands in for a dataset and its `collate_fn`. Making one runs none of the user's code."""

    def __init__(self, spec: FetchSpec, cache: "Cache | None") -> None:
        """Raises `NoPlan` if the first sample shows that it would not work, or would not pay."""
        self._spec = spec
        self._cache = cache
        self._innermost = next(innermost(spec.dataset), None)
        self._compiled = Compiled(Program(spec.dataset))
        try:
            with extensions.trial():
                gathered, computed = self._try_out()
        except NoPlan:
            raise
        except Exception as error:
            raise NoPlan("its first sample cannot be read as planned") from error
        self._found = self._compiled.program.found
        maker = self._compiled.maker
        #: How many files an epoch decodes.
        self.files = length_hint(spec.dataset) if maker and maker.has_files else 0
        #: A smaller batch is left to the dataset's own code, which is quicker for it.
        self.min_batch_size = self._min_batch_size()
        #: Set if only timing can show whether the plan gains.
        self.race = self._race()
        #: Whether `bound` can keep all that it reads, so that threads can stand in for workers.
        self.can_be_bound = (
            self._found.is_complete
            and self.level == "full"
            and not self.collation
            and snapshot.is_self_contained(self._found.reads)
        )
        #: A measure of the work in a sample. Most of computing one holds the GIL.
        self.sample_bytes = gathered + computed // 8 if maker is None else 1 << 20
        is_of_text = self._found.uses_extensions or (self.collation and self.collation.is_librarys)
        if computed > _MAX_SAMPLE_BYTES and self._found.has_users_code and not is_of_text:
            raise NoPlan("samples this large are made as quickly one by one")

    @property
    def collation(self) -> CollateProgram | None:
        """The compiled `collate_fn`, unless it is the default one or is given images."""
        return self._compiled.collation

    @property
    def level(self) -> Level:
        """`"full"` if its fetchers run no user code."""
        if self.collation is not None:
            return self.collation.level
        maker = self._compiled.maker
        is_partial = self._compiled.has_own_collate or (maker and not maker.is_full)
        return "partial" if is_partial else "full"

    @property
    def draws(self) -> bool:
        """Whether it may draw from the generator that it is given."""
        return self._compiled.maker is not None

    @property
    def has_one_kernel(self) -> bool:
        """Whether all of a batch's pixels are moved by its last step, which needs no GIL.

        Each of torch's calls lets the GIL go, so threads that prepared such batches side by side
        would spend more time on handing it over than on work.
        """
        maker = self._compiled.maker
        return maker is not None and all(map(maker.only_moves, self._found.transformed))

    @property
    def uses_cache(self) -> bool:
        """Whether it has anything to keep in the loader's cache."""
        return self._cache is not None and self.files > 0

    def cache_needs(self) -> dict[str, float]:
        """Returns the mean bytes for a sample, by the description of each thing that it keeps."""
        assert self._compiled.maker is not None
        _, pictures, _ = self._compiled.run(range(0, self.files, self.files // 32 + 1), Pool())
        return self._compiled.maker.cache_needs(pictures) if pictures else {}

    def is_worth_keeping(self) -> bool:
        """Returns whether to keep it between epochs, when it may hold data that was replaced."""
        if self.race is not None or not self._compiled.program.is_one_graph:
            return False
        return sum(_rough_size(read.value) for read in self._found.reads) <= _MAX_KEPT_BYTES

    def is_current(self) -> bool:
        """Returns whether planning anew would give this plan again."""
        compiled = self._compiled
        try:
            _, pictures, _ = compiled.run([0], Pool())
        except Exception:
            return False
        if compiled.program.found is not self._found or collation.has_additions():
            return False
        is_same_size = not self.files or self.files == length_hint(self._spec.dataset)
        return is_same_size and (compiled.maker is None or compiled.maker.is_current(pictures))

    def key(self) -> Hashable:
        """Returns a value that is equal for plans that `agrees` need not be asked about again."""
        codes = [read.value for read in self._found.reads if read.key == "__code__"]
        collates = self.collation and self.collation.key
        return type(self._innermost).__name__, frozenset(codes), self.draws, collates

    def agrees(self) -> bool:
        """Compares it with the dataset on a few samples."""
        if self.draws:
            return True  # Its stages are probed, and calling the dataset would draw.
        is_data = type(self._innermost) in (list, tuple) or extensions.is_table(self._innermost)
        if self.level != "full" and is_data:
            return True  # A table's rows have been compared with the library's.
        # A `collate_fn` that is not fully compiled may have effects, so it is not called.
        compiled = copy.copy(self._compiled)
        compiled.collation = self.collation if self.level == "full" else None
        collate = self._spec.collate_fn if compiled.collation else default_collate
        with extensions.trial():
            for indices in [[0], [1], [2]] + ([[0, 1, 2]] if compiled.collation else []):
                try:
                    planned: Any = compiled.evaluate(indices, Pool(), default_collate)
                except Exception:
                    continue
                own = collate(probes.own_samples(self._spec.dataset, indices))
                if not probes.are_same(planned.batch, own):
                    return False
        return True

    def steps(self) -> list[Step]:
        """Returns its lines for `explain()`."""
        steps = [*dict.fromkeys(map(_describe, innermost(self._spec.dataset)))]
        if (maker := self._compiled.maker) is not None:
            steps += maker.steps()
        if self.collation is not None:
            steps += self.collation.steps()
        elif self._compiled.has_own_collate:
            steps.append(collation.describe(self._spec.collate_fn))
        elif maker is not None and steps[-1].how == "fused":
            steps.append(Step(f"{steps.pop().what} + collate", "fused"))
        else:
            steps.append(Step("collate", "fused"))
        return steps + (self.race.steps() if self.race else [])

    def needs_fork(self) -> str | None:
        """Names what it reads that a worker which is not forked may see differently, if anything.

        Such a worker imports modules anew, and so misses what the main script did at run time.
        """
        maker = self._compiled.maker
        return snapshot.needs_fork(self._found.reads) or (maker.needs_fork() if maker else None)

    def bound(self, keep: Keep) -> "BatchPlan":
        """Returns this plan on the dataset as it is now, which is what a worker would see."""
        taken = snapshot.Snapshot(self._spec.dataset, self._found.reads, keep)
        maker = self._compiled.maker
        code = combined(*self._found.codes, *([maker.code] if maker else []))
        plan = copy.copy(self)
        plan._spec = dataclasses.replace(self._spec, dataset=taken.dataset, as_worker=True)
        plan._compiled = Compiled(
            Program(taken.dataset, taken.frozen),
            maker=maker and maker.bound(taken.copy_of),
            state=WorkerState(code, taken.is_current),
        )
        return plan

    def fetcher(
        self, pool: Pool, generator: torch.Generator | None, sample_loop: SampleLoop
    ) -> Fetcher:
        """Returns one worker's fetcher. See `Plan.fetcher`."""
        spec = self._spec
        compiled = self._compiled
        generator = generator or torch.default_generator
        own_code = MapFetcher(spec, pool, sample_loop).fetch
        if compiled.state is not None:
            own_code = functools.partial(_as_bound, compiled, generator, own_code)
        fetch: Fetcher = BatchFetcher(
            compiled,
            dispatch.for_collation(spec),
            pool,
            generator,
            sample_loop,
            own_code=own_code,
            min_batch_size=self.min_batch_size,
        ).fetch
        if self.race is not None:
            fetch = self.race.between(fetch, own_code, sample_loop)
        return fetch if compiled.state is None else compiled.state.applied_to(fetch)

    def _try_out(self) -> tuple[int, int]:
        """Compiles for the first sample, and returns the bytes that it gathers and computes."""
        compiled = self._compiled
        result, pictures, _ = compiled.run([0], Pool())
        self._only_hands_on = type(result) is Objects
        is_default = collation.is_default(self._spec.collate_fn)
        if pictures is not None:
            require_vision()
            from stoker.planning.vision.image_maker import ImageMaker

            compiled.has_own_collate = not is_default or collation.has_additions()
            compiled.maker = ImageMaker(
                compiled.program, self._cache, collated=not compiled.has_own_collate
            )
        elif not is_default:
            is_table = extensions.is_table(self._innermost)
            compiled.collation = CollateProgram(self._spec.collate_fn, is_table, self._first_few)
            return 0, compiled.collation.sample_bytes
        elif collation.has_additions():
            raise NoPlan("default_collate_fn_map takes the samples one by one")
        first = compiled.assemble(result, pictures, 1, default_collate)
        if not isinstance(first, Assembly):
            return 0, 0
        size = probes.tensor_bytes(first.batch)
        gathered = first.gathered_bytes if compiled.program.found.has_users_code else size
        return gathered, size - gathered

    def _first_few(self) -> tuple[Any, int]:
        """Some samples, and their number. The first alone is often an empty line."""
        try:
            result, _, count = self._compiled.run(range(_MIN_COLLATED_BATCH - 1), Pool())
        except Exception:
            result, _, count = self._compiled.run([0], Pool())
        return result, count

    def _min_batch_size(self) -> int:
        if extensions.is_table(self._innermost):
            return _MIN_TABLE_BATCH
        if self.collation is not None:
            return _MIN_COLLATOR_BATCH if self.collation.is_librarys else _MIN_COLLATED_BATCH
        if self.draws or not self._found.has_users_code:
            return 1
        is_of_text = self._found.uses_extensions or self._found.uses_sequences
        return _MIN_COLLATED_BATCH if is_of_text or self._only_hands_on else _MIN_BATCH

    def _race(self) -> Race | None:
        found = self._found
        if self.collation is not None:
            gains_when_large = self.collation.is_librarys and found.uses_extensions
            return Race(_SURE_COLLATOR_BATCH) if gains_when_large else Race()
        is_in_doubt = not self.draws and found.uses_sequences and not found.uses_extensions
        return Race() if is_in_doubt else None


def _rough_size(value: Any, depth: int = 3) -> int:
    """Returns the bytes of some data, by taking a long container's members to be like its first."""
    if type(value) in (torch.Tensor, np.ndarray):
        return int(value.nbytes)
    if type(value) is np.memmap or hdf5.handles(value):
        return sys.maxsize  # It would keep a file open that the user may want to write again.
    if frames.is_table(value):
        return 64 * int(value.size)
    if type(value) not in (list, tuple, dict) or not value or not depth:
        return sys.getsizeof(value) if type(value) in (str, bytes) else 64
    members = [*itertools.islice(value.values() if type(value) is dict else value, 8)]
    return sum(_rough_size(each, depth - 1) for each in members) * len(value) // len(members)


def _describe(dataset: Any) -> Step:
    name = type(dataset).__name__
    if extensions.is_table(dataset):
        return Step(name, "read from Arrow's columns")
    if type(dataset) in (list, tuple):
        return Step(name, "indexed")
    return Step(f"{name}.__getitem__", "run on a batch at a time")


def _as_bound(compiled: Compiled, generator: torch.Generator, fetch: Fetcher, indices: Any) -> Any:
    """Runs the dataset's own code on the snapshot, with its worker's generator."""
    assert compiled.state is not None
    if (maker := compiled.maker) is None:
        return compiled.state.run_as_written(fetch, indices)

    def drawing(indices: Any) -> Any:
        with maker.drawing_from(generator):
            return fetch(indices)

    return compiled.state.run_as_written(drawing, indices)
