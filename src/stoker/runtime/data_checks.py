"""`DataChecks`: warnings, each with its cure, where torch would silently give doubtful data."""

from collections.abc import Sized

from torch.utils.data import DistributedSampler

from stoker._types import UserDataset, UserSampler
from stoker.checkpoint.progress import EpochProgress
from stoker.diagnostics.data_warnings import WarnOnce
from stoker.fetching import digests, worker_state
from stoker.fetching.report import WorkerReport
from stoker.objects.fingerprint import DatasetFingerprint
from stoker.randomness.generators import GeneratorStates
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
    "That is harmless only if those draws just augment. Pass seed=0 (or any number) to "
    "stoker.DataLoader, or use workers.",
}


def _is_whole(progress: EpochProgress) -> bool:
    """Returns whether an epoch gave every batch. Some frameworks never ask for its end."""
    sampler = progress.sampler_info.sampler
    return progress.finished or (isinstance(sampler, Sized) and progress.delivered >= len(sampler))


class DataChecks:
    """Warns, once for each loader, of mistakes that silently repeat or change data."""

    #: The keys of a `WorkerReport` that `check_report` looks at.
    REPORT_KEYS = frozenset(
        {
            "copied_generator",
            "divergence",
            "has_concurrent_draws",
            "stream_digest",
            "unrestored_generator",
            "unseeded_generator",
        }
    )

    def __init__(self, warner: WarnOnce) -> None:
        self._warner = warner
        self._last_order: tuple[int, int] | None = None
        self._last_epoch: EpochProgress | None = None
        self._inherited: GeneratorStates = {}
        self._repeating_generators: set[str] = set()
        self._digests: list[tuple[digests.Digest, bool]] = []
        #: Whether two workers' streams have yet to be compared.
        self.wants_stream_digests = True

    @property
    def wants_copied_generators(self) -> bool:
        """Whether workers should still look for a generator that each has a copy of."""
        return "copied-generator" not in self._warner.issued

    def check_sampler(self, progress: EpochProgress) -> None:
        """Warns of a `DistributedSampler` that repeats its order, or pads an evaluation.

        This runs at an epoch's first batch, since some frameworks call `set_epoch` after `iter()`.
        """
        sampler: UserSampler = progress.sampler_info.distributed
        if sampler is None or type(sampler).__iter__ not in _DISTRIBUTED_ORDERS:
            return
        last = self._last_epoch
        self._last_epoch = progress
        before = self._last_order
        self._last_order = (getattr(sampler, "seed", 0), sampler.epoch)
        # A look at the first batches, before training begins, is no epoch.
        is_repeat = last is not None and before == self._last_order and _is_whole(last)
        if sampler.shuffle and is_repeat and not progress.config.seed_keys:
            self._warner.warn(
                "missing-set-epoch",
                "DistributedSampler gives the same order as in the last epoch. Call "
                "loader.set_epoch(epoch) or sampler.set_epoch(epoch) before each one, or pass "
                "seed=0 (or any number) to stoker.DataLoader.",
            )
        size = len(sampler.dataset)
        batch_sampler = builtin.split(progress.sampler_info.sampler).batch_sampler
        is_dropped = (
            batch_sampler is not None
            and batch_sampler.drop_last
            and sampler.num_samples % batch_sampler.batch_size
        )
        if not sampler.shuffle and (extra := sampler.total_size - size) > 0 and not is_dropped:
            self._warner.warn(
                "padded-ranks",
                f"DistributedSampler repeats {extra} of {size:,} samples to give "
                f"{sampler.num_replicas} ranks equal shares, so an evaluation counts them twice. "
                "Use stoker.DistributedSampler(..., pad=False).",
            )

    def expect_new_workers(self, workers: int, inherited: GeneratorStates) -> None:
        """Prepares for the reports of new workers, which copy the `inherited` generator states."""
        before = self._inherited
        self._inherited = inherited
        self._digests = []
        self._repeating_generators = {
            name for name, state in inherited.items() if workers > 1 or before.get(name) == state
        }

    def check_report(self, report: WorkerReport, dataset: UserDataset) -> None:
        """Warns of whatever a worker's report has found."""
        if (name := report.get("copied_generator")) in self._repeating_generators:
            self._warner.warn(
                "copied-generator",
                f"Each worker draws from its own copy of the generator {name}, "
                "so the same numbers repeat in every worker and epoch. Pass seed=0 (or any "
                "number) to stoker.DataLoader, or reseed the generator in worker_init_fn.",
            )
        if name := report.get("unseeded_generator"):
            self._warner.warn(
                "unseeded-generator",
                f"The generator {name} was made while samples were read, so seed= does not "
                "seed it, and its draws may depend on the workers. Make it in __init__.",
            )
        if name := report.get("unrestored_generator"):
            self.warn_unrestored(name)
        if report.get("divergence") == "redone":
            self._warner.warn(
                "resume-diverged",
                f"{type(dataset).__name__} was restored from an earlier batch, and the batches "
                "since then had other values when they were made again. So its generators and its "
                "own state may differ from an unbroken run's. It reads something that is not "
                "saved, such as the clock or a value that the training loop changes.",
            )
        elif "divergence" in report:
            self._warner.warn(
                "resume-diverged",
                f"{type(dataset).__name__} gave other samples when it was resumed than when it was "
                "first read, so samples of this epoch may repeat or be missed. "
                + _DIVERGENCES[report["divergence"]],
            )
        if "has_concurrent_draws" in report:
            self._warner.warn(
                "concurrent-draws",
                "The dataset draws random numbers, and with concurrency= the samples in flight "
                "share the generators, so those draws won't repeat in another run or after a "
                "resume, even with seed=. Draw in collate_fn or the training step, or from a "
                "generator that is seeded by the index.",
            )
        if "stream_digest" in report and self.wants_stream_digests:
            self._digests.append((report["stream_digest"], report["may_be_split"]))
            if len(self._digests) == 2:
                self._compare_streams(dataset)

    def check_unchanged(self, fingerprint: DatasetFingerprint, *, is_compiled: bool) -> None:
        """Warns if the dataset has changed since persistent workers took their copies."""
        if (changed := fingerprint.difference()) is None:
            return
        effect = "they still use their old copy"
        if is_compiled:
            effect = (
                "torch's would not see that. This loader's compiled plan keeps the objects that it "
                "began with, but reads their data in place, and so may see a write into them"
            )
        self._warner.warn(
            "stale-workers",
            f"{changed} has changed since the persistent workers started, and {effect}. Pass "
            "persistent_workers=False, or call loader.close() after a change.",
        )

    def warn_unrestored(self, name: str) -> None:
        """Warns that a generator could not be given its saved state."""
        self._warner.warn(
            "unrestored-generator",
            f"The generator {name} is made at first use, and could not be given its saved state, "
            "so its draws may differ from an unbroken run's. Make it in __init__.",
        )

    def check_replay(self, progress: EpochProgress, dataset: UserDataset) -> None:
        """Warns if a stream has to be read from its start to reach its position."""
        if any(
            worker_state.needs_replay(state) and state["batches"]
            for state in progress.delivered_states
        ):
            self._warner.warn(
                "stream-replayed",
                f"{type(dataset).__name__} is replayed to its place, which takes as long as "
                "reading it did. Give it, or its iterator, state_dict() and load_state_dict(), and "
                "each rank its own state.",
            )

    def warn_interrupted_batch(self, what: str) -> None:
        """Warns that an interrupted batch has changed `what`, which cannot be undone."""
        self._warner.warn(
            "interrupted-batch",
            f"The batch that was interrupted is made again, but {what} could not be put back to "
            "before it, so the data may differ from an unbroken run's. With workers it is exact.",
        )

    def warn_interrupted_workers(self) -> None:
        """Warns that an interrupt made the worker processes start again."""
        self._warner.warn(
            "interrupted-workers",
            "An interrupt fell while next() was talking to the workers, so they were started again "
            "from the last delivered batch. The data is unchanged, unless it depends on state "
            "hidden in the dataset. Give such a dataset state_dict() and load_state_dict().",
        )

    def warn_epoch_restarted(self) -> None:
        """Warns that a second `iter()` has restarted the epoch of a running loop."""
        self._warner.warn(
            "epoch-restarted",
            "A second iter() on a loader with persistent workers has restarted the epoch that this "
            "loop was in, so samples repeat. Look at batches through another loader, or pass "
            "persistent_workers=False.",
        )

    def _compare_streams(self, dataset: UserDataset) -> None:
        (one, one_may_be_split), (other, other_may_be_split) = self._digests
        self.wants_stream_digests = False
        if digests.are_repeats(one, other, may_be_split=one_may_be_split or other_may_be_split):
            self._warner.warn(
                "repeated-stream",
                f"Every worker gives the same samples of {type(dataset).__name__}, so each comes "
                "once for each worker. Split it by get_worker_info() in __iter__, or use "
                "num_workers=1.",
            )
