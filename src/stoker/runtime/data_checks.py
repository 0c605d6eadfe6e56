"""Noticing where torch silently gives doubtful data. Each trap gets one warning, with its cure."""

from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from stoker.checkpoint.progress import EpochProgress
from stoker.diagnostics.errors import WarnOnce
from stoker.fetching import digests, worker_state
from stoker.randomness.generators import States
from stoker.sampling import builtin, samplers

_DISTRIBUTED_ORDERS = (DistributedSampler.__iter__, samplers.DistributedSampler.__iter__)
# By the kind of divergence that a resumed stream's worker reports: its cause, and the cure.
_DIVERGENCES = {
    "replayed": "Seed whatever shuffles or augments it, or give it state_dict() and "
    "load_state_dict().",
    "restored": "Its state_dict() leaves out something that decides its samples, such as a shuffle "
    "buffer, a seed or a value that the training loop changes. Add that, or remove state_dict() so "
    "that it is replayed from its start.",
    "shared": "It shares a random generator with the training loop, whose draws are not replayed. "
    "That is harmless only if those draws just augment. Pass seed=, or use workers.",
}


def _is_whole(progress: EpochProgress) -> bool:
    """Some frameworks stop at the last batch, and never see the end."""
    sampler = progress.sampler_info.sampler
    return progress.finished or (isinstance(sampler, Sized) and progress.delivered >= len(sampler))


class DataChecks:
    """One loader's."""

    #: What `check_report` looks for.
    TIDINGS = frozenset({"copied", "digest", "diverged", "late", "shared", "unrestored"})

    def __init__(self, warner: WarnOnce) -> None:
        self._warner = warner
        self._order: tuple[int, int] | None = None
        self._last: EpochProgress | None = None
        self._inherited: States = {}
        self._repeating: set[str] = set()
        self._digests: list[tuple[digests.Digest, bool]] = []
        #: Whether two workers' streams have yet to be compared.
        self.doubts_stream = True

    @property
    def doubts_generators(self) -> bool:
        return "generator" not in self._warner.given

    def check_sampler(self, progress: EpochProgress) -> None:
        """At an epoch's first batch, since some frameworks call `set_epoch` after `iter()`."""
        sampler: Any = progress.sampler_info.distributed
        if sampler is None or type(sampler).__iter__ not in _DISTRIBUTED_ORDERS:
            return
        last, self._last = self._last, progress
        before, self._order = self._order, (getattr(sampler, "seed", 0), sampler.epoch)
        # A look at the first batches, before training begins, is no epoch.
        is_repeat = last is not None and before == self._order and _is_whole(last)
        if sampler.shuffle and is_repeat and not progress.duty.keys:
            self._warner.warn(
                "set_epoch",
                "DistributedSampler gives the same order as in the last epoch. Call "
                "loader.set_epoch(epoch) or sampler.set_epoch(epoch) before each one, or pass "
                "seed=.",
            )
        size, batcher = len(sampler.dataset), builtin.split(progress.sampler_info.sampler)[0]
        is_dropped = (
            batcher is not None and batcher.drop_last and sampler.num_samples % batcher.batch_size
        )
        if not sampler.shuffle and (extra := sampler.total_size - size) > 0 and not is_dropped:
            self._warner.warn(
                "padding",
                f"DistributedSampler repeats {extra} of {size:,} samples to give "
                f"{sampler.num_replicas} ranks equal shares, so an evaluation counts them twice. "
                "Use stoker.DistributedSampler(..., pad=False).",
            )

    def note_new_workers(self, loader: DataLoader[Any], inherited: States) -> None:
        """`inherited` are the states of the dataset's generators, of which workers get copies."""
        before, self._inherited, self._digests = self._inherited, inherited, []
        several = loader.num_workers > 1
        self._repeating = {n for n, state in inherited.items() if several or before.get(n) == state}

    def check_report(self, more: dict[str, Any], dataset: Any) -> None:
        if more.get("copied") in self._repeating:
            self._warner.warn(
                "generator",
                f"Each worker draws from its own copy of the generator {more['copied']}, so the "
                "same numbers repeat in every worker and epoch. Pass seed=, or reseed it in "
                "worker_init_fn.",
            )
        if "late" in more:
            self._warner.warn(
                "late",
                f"The generator {more['late']} was made while samples were read, so seed= does not "
                "seed it, and its draws may depend on the workers. Make it in __init__.",
            )
        if "unrestored" in more:
            self.note_unrestored(more["unrestored"])
        if more.get("diverged") == "redone":
            self._warner.warn(
                "diverged",
                f"{type(dataset).__name__} was restored from an earlier batch, and the batches "
                "since then had other values when they were made again. So its generators and its "
                "own state may differ from an unbroken run's. It reads something that is not "
                "saved, such as the clock or a value that the training loop changes.",
            )
        elif "diverged" in more:
            self._warner.warn(
                "diverged",
                f"{type(dataset).__name__} gave other samples when it was resumed than when it was "
                "first read, so samples of this epoch may repeat or be missed. "
                + _DIVERGENCES[more["diverged"]],
            )
        if "shared" in more:
            self._warner.warn(
                "shared",
                "The dataset draws random numbers, and with concurrency= the samples in flight "
                "share the generators, so those draws won't repeat in another run or after a "
                "resume, even with seed=. Draw in collate_fn or the training step, or from a "
                "generator that is seeded by the index.",
            )
        if "digest" in more and self.doubts_stream:
            self._digests.append(more["digest"])
            if len(self._digests) == 2:
                self._compare_streams(dataset)

    def check_change(self, changed: str | None, *, is_compiled: bool) -> None:
        if changed is None:
            return
        effect = "they still use their old copy"
        if is_compiled:
            effect = (
                "torch's would not see that. This loader's compiled plan keeps the objects that it "
                "began with, but reads their data in place, and so may see a write into them"
            )
        self._warner.warn(
            "stale",
            f"{changed} has changed since the persistent workers started, and {effect}. Pass "
            "persistent_workers=False, or call loader.close() after a change.",
        )

    def note_unrestored(self, name: str) -> None:
        self._warner.warn(
            "unrestored",
            f"The generator {name} is made at first use, and could not be given its saved state, "
            "so its draws may differ from an unbroken run's. Make it in __init__.",
        )

    def note_replay(self, progress: EpochProgress, dataset: Any) -> None:
        if any(worker_state.needs_replay(mark) and mark["batches"] for mark in progress.marks):
            self._warner.warn(
                "replay",
                f"{type(dataset).__name__} is replayed to its place, which takes as long as "
                "reading it did. Give it, or its iterator, state_dict() and load_state_dict(), and "
                "each rank its own state.",
            )

    def note_irreversible(self, what: str) -> None:
        self._warner.warn(
            "irreversible",
            f"The batch that was interrupted is made again, but {what} could not be put back to "
            "before it, so the data may differ from an unbroken run's. With workers it is exact.",
        )

    def note_restart_after_interrupt(self) -> None:
        self._warner.warn(
            "interrupt",
            "An interrupt fell while next() was talking to the workers, so they were started again "
            "from the last delivered batch. The data is unchanged, unless it depends on state "
            "hidden in the dataset. Give such a dataset state_dict() and load_state_dict().",
        )

    def note_stale_iterator(self) -> None:
        self._warner.warn(
            "restarted",
            "A second iter() on a loader with persistent workers has restarted the epoch that this "
            "loop was in, so samples repeat. Look at batches through another loader, or pass "
            "persistent_workers=False.",
        )

    def _compare_streams(self, dataset: Any) -> None:
        (one, asked), (other, also_asked) = self._digests
        self.doubts_stream = False
        if digests.are_repeats(one, other, may_be_split=asked or also_asked):
            self._warner.warn(
                "stream",
                f"Every worker gives the same samples of {type(dataset).__name__}, so each comes "
                "once for each worker. Split it by get_worker_info() in __iter__, or use "
                "num_workers=1.",
            )
