"""Beginning each epoch: anew, with the draws that torch takes, or from a loaded state."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from stoker import _torch
from stoker.checkpoint.epoch_counter import EpochCounter
from stoker.checkpoint.open_iterators import OpenIterators
from stoker.checkpoint.progress import EpochProgress
from stoker.checkpoint.state_format import State, is_for_trainer, saved_selection
from stoker.diagnostics.errors import WarnOnce
from stoker.diagnostics.stats import StatsAccumulator
from stoker.fetching.datapipes import PipeSeeder, is_iter_pipe, seed_pipe
from stoker.fetching.producer import Duty, held_generators, with_globals
from stoker.loader.options import option
from stoker.objects.selection import selection_checksum
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import States
from stoker.randomness.seeds import SeedDomain, derive
from stoker.sampling import cursor_factory
from stoker.sampling.array_cursors import SeekableCursor
from stoker.sampling.cursor import Cursor, EndlessCursor
from stoker.sampling.orders import draw_seed
from stoker.sampling.sampler_info import SamplerInfo

T = TypeVar("T")


class EpochManager:
    """What one loader remembers of its epochs."""

    def __init__(self, epoch: int = 0) -> None:
        self.epochs = EpochCounter(epoch)
        self.warner = WarnOnce()
        #: Of the iterator that was made or used last.
        self.progress: EpochProgress | None = None
        #: A state whose epoch has delivered nothing yet, and whether it is another rank's.
        self.loaded: State | None = None
        self.is_foreign = False
        #: The latest argument of the loader's `set_epoch`.
        self.told: int | None = None
        #: The epoch that was asked for instead of a loaded position's.
        self.wanted: int | None = None
        #: If somebody wants them, every epoch's.
        self.all_stats: list[StatsAccumulator] | None = None
        self.open_iterators = OpenIterators(self.warner)
        #: A loaded state's generators of the dataset, until they are known to exist.
        self.unrestored: States = {}
        #: Whether `iter()` is running, when no state is whole.
        self.is_starting = False
        self._pipes: PipeSeeder | None = None
        self._holdings: DiscoveredGenerators | None = None
        self._selection: int | None = None
        #: While `iter()` runs, what `begin` found: sampler, epoch, `loaded` and `progress`.
        self._before_begin: tuple[SamplerInfo, int, State | None, EpochProgress | None] | None = (
            None
        )

    def holdings(self, holder: Any) -> DiscoveredGenerators:
        """The generators of a loader's or a recipe's dataset and `collate_fn`, as they are now."""
        self._holdings = held_generators(holder, self._holdings)
        return self._holdings

    def all_generators(self, holder: Any) -> DiscoveredGenerators:
        return with_globals(self.holdings(holder))

    def selection(self, dataset: Any, *, anew: bool) -> int:
        """The checksum of the dataset's split. It reads all indices, so an epoch keeps it."""
        if self._selection is None or anew:
            self._selection = selection_checksum(dataset)
        return self._selection

    def take_unrestored(self) -> States:
        unrestored, self.unrestored = self.unrestored, {}
        return unrestored

    def begin(self, loader: DataLoader[Any], kept: EpochProgress | None = None) -> EpochProgress:
        """`kept` is the last epoch of workers that go on into this one."""
        sampler_info, seed = SamplerInfo(_torch.index_sampler(loader)), option(loader, "seed")
        epoch = self.epochs.upcoming(sampler_info, seeded=seed is not None)
        self._before_begin = sampler_info, epoch, self.loaded, self.progress
        self._selection = None
        loaded = self.loaded
        position = loaded and loaded["position"]
        if position and (seed is not None or sampler_info.epoch is None):
            self.epochs.set(sampler_info, position["epoch"])
        progress = self._new_progress(loader, sampler_info, seed)
        carried = [] if loaded is None or is_for_trainer(loaded) else loaded["marks"]
        workers = max(loader.num_workers, 1)
        progress.marks = (carried + [{}] * workers)[:workers]
        progress.received = progress.marks.copy()
        if seed is not None:
            self._seed(progress, loader, seed)
        elif position:
            progress.shared_seed = position["shared_seed"]
            seed_pipe(loader.dataset, progress.shared_seed)
        if self.unrestored:
            self._restore_held(loader, is_mid_epoch=bool(position))
        if loaded is not None and position:
            self._resume(progress, loader, loaded)
        elif seed is not None:
            progress.cursor.open()
        else:
            base_seed = kept.base_seed if kept else loaded and loaded["base_seed"]
            self._draw(progress, loader, base_seed)  # type: ignore[arg-type]
        if any("abandoned" in mark for mark in progress.marks):
            self.warner.warn(
                "abandoned",
                "A worker's stream was last seen in the middle of an earlier epoch, which was "
                "abandoned, so it may go on from there and leave samples out. Save after more "
                "batches, or pass persistent_workers=False.",
            )
        if not position:
            self.loaded = None
        if self.all_stats is not None:
            self.all_stats.append(progress.stats)
        self.open_iterators.add(progress)
        self.progress = progress
        return progress

    def starting(self, start: Callable[[DataLoader[Any]], T], loader: DataLoader[Any]) -> T:
        """Do the work of `iter()`. After an error or an interrupt, the same epoch comes next."""
        wanted = self.wanted
        try:
            self.is_starting = True
            return start(loader)
        except BaseException:
            if self._before_begin is not None:
                sampler_info, epoch, self.loaded, self.progress = self._before_begin
                self.epochs.set(sampler_info, epoch)
            self.wanted = wanted
            raise
        finally:
            self._before_begin = None
            self.is_starting = False

    def reopen(self, progress: EpochProgress, loader: DataLoader[Any]) -> None:
        """Once new workers have started, torch does both of these again, and samplers can tell."""
        if progress.reopens:
            progress.cursor.open()
            self._pipe_seeder(loader).reseed(loader.generator)

    def set_epoch(self, loader: DataLoader[Any], epoch: int) -> None:
        if self.loaded is not None and (position := self.loaded["position"]) is not None:
            self.wanted = None if epoch == position["epoch"] else epoch
            if epoch == self.told == position["epoch"]:
                return  # Loading has told them, and has restored what followed from that.
        elif self.loaded is not None:
            self.loaded["epoch"] = epoch
        self.announce(loader, epoch)
        if self.loaded is None or self.loaded["position"] is None:
            self.epochs.set(SamplerInfo(_torch.index_sampler(loader)), epoch)

    def announce(self, loader: DataLoader[Any], epoch: int) -> None:
        self.told = epoch
        if self.loaded is None or self.loaded["position"] is None or self.wanted is not None:
            SamplerInfo(_torch.index_sampler(loader)).set_epoch(epoch)
        if hasattr(type(loader.dataset), "set_epoch"):
            loader.dataset.set_epoch(epoch)  # type: ignore[attr-defined]

    def take_wanted_epoch(self, loader: DataLoader[Any]) -> int | None:
        """Another epoch than a loaded position's, if one was asked for.

        The sampler can ask only for a later one, as some frameworks count from 0 after a resume.
        """
        wanted, self.wanted = self.wanted, None
        if self.loaded is None or (position := self.loaded["position"]) is None:
            return None
        epoch = SamplerInfo(_torch.index_sampler(loader)).epoch
        left = self.loaded["generators"].get("epoch", position["epoch"])
        if wanted is None and self.progress is None and epoch is not None and epoch.read() > left:
            return epoch.read()
        return wanted

    def move_on(self, loader: DataLoader[Any], epoch: int) -> None:
        """After a loaded position's epoch has been ended, which may have undone `set_epoch`."""
        self.loaded = None
        if self.told == epoch:
            self.announce(loader, epoch)
        self.epochs.set(SamplerInfo(_torch.index_sampler(loader)), epoch)

    def note_end(self, progress: EpochProgress) -> None:
        """Under `seed=` a DistributedSampler moves on now, so that asking for it again shows."""
        sampler, following = progress.sampler_info.distributed, progress.epoch + 1
        is_counting = progress.duty.keys is not None and self.epochs.counted == following
        if is_counting and getattr(sampler, "epoch", None) == progress.epoch:
            self.epochs.set(progress.sampler_info, following)

    def adopt(self, body: State, *, is_foreign: bool) -> None:
        self.progress, self.is_foreign, self.loaded, self.wanted = None, is_foreign, body, None
        self.open_iterators.clear()
        states = {} if is_foreign else body["generators"]
        self.unrestored = {
            name: state
            for name, state in states.items()
            if name.startswith(("dataset", "collate_fn"))
        }

    def _restore_held(self, loader: DataLoader[Any], *, is_mid_epoch: bool) -> None:
        """See to the generators that were made between loading and `iter()`, as by `set_epoch`."""
        held = self.holdings(loader)
        if is_mid_epoch:
            held.write(self.unrestored)
        else:
            self.unrestored = {n: state for n, state in self.unrestored.items() if n not in held}

    def _new_progress(
        self, loader: DataLoader[Any], sampler_info: SamplerInfo, seed: int | None
    ) -> EpochProgress:
        epoch = self.epochs.take(sampler_info, seeded=seed is not None)
        dataset, batched = loader.dataset, _torch.is_batched(loader)
        keys = None if seed is None else _keys(seed, epoch, sampler_info, dataset)
        cursor: Cursor
        if isinstance(dataset, IterableDataset):
            cursor = EndlessCursor(loader.batch_sampler)
        elif seed is None:
            cursor = cursor_factory.torch_cursor(sampler_info, dataset, batched=batched)
        else:
            key = derive(seed, epoch, SeedDomain.ORDER)
            cursor = cursor_factory.seeded_cursor(
                sampler_info, dataset, key, loader.generator, batched=batched
            )
        if isinstance(cursor, SeekableCursor):
            # It has a copy of the sampler. Moving on now lets the user ask for this epoch again.
            self.epochs.set(sampler_info, epoch + 1)
        skips, workers = option(loader, "skip_errors"), max(loader.num_workers, 1)
        duty = Duty(
            skips,
            loader.batch_size or 1,
            keys,
            sampler_info.world,
            workers,
            loader.persistent_workers,
        )
        return EpochProgress(epoch, cursor, sampler_info, duty, self.warner, batched=batched)

    def _draw(
        self, progress: EpochProgress, loader: DataLoader[Any], base_seed: int | None
    ) -> None:
        """Take the draws that torch takes, in its order. Workers that go on have a `base_seed`."""
        pipes = self._pipe_seeder(loader)
        if base_seed is None:
            progress.shared_seed = pipes.reseed(loader.generator)
            progress.cursor.open()
            progress.base_seed, progress.reopens = draw_seed(loader.generator), True
        else:
            progress.cursor.open()
            progress.base_seed, progress.shared_seed = base_seed, pipes.reseed(loader.generator)

    def _seed(self, progress: EpochProgress, loader: DataLoader[Any], seed: int) -> None:
        share = _share(progress.sampler_info, loader.dataset)
        progress.base_seed = derive(seed, progress.epoch, SeedDomain.WORKERS, share) >> 2
        if is_iter_pipe(loader.dataset):
            progress.shared_seed = derive(seed, progress.epoch, SeedDomain.PIPES) >> 1
            seed_pipe(loader.dataset, progress.shared_seed)

    def _resume(self, progress: EpochProgress, loader: DataLoader[Any], loaded: State) -> None:
        position, cursor = loaded["position"], progress.cursor
        is_seeded = progress.duty.keys is not None
        index_batches = (cursor.restore_other_rank if self.is_foreign else cursor.restore)(
            position["cursor"]
        )
        progress.resume(index_batches)
        progress.saved_selection = saved_selection(loaded, progress.sampler_info)
        progress.epoch, progress.drew = position["epoch"], loaded["draws"]
        progress.turn, progress.delivered = position["turn"], position["delivered"]
        progress.skipped = 0 if self.is_foreign else position["skipped"]
        if not is_seeded and self.is_foreign:
            progress.base_seed = derive(loaded["base_seed"], progress.sampler_info.rank) >> 2
        elif not is_seeded:
            progress.base_seed = loaded["base_seed"]
        if loaded["epoch"] > progress.epoch + 1 and is_seeded:
            self.epochs.set(progress.sampler_info, loaded["epoch"])

    def _pipe_seeder(self, loader: DataLoader[Any]) -> PipeSeeder:
        self._pipes = self._pipes or PipeSeeder(loader.dataset)
        return self._pipes


def _keys(seed: int, epoch: int, sampler_info: SamplerInfo, dataset: object) -> tuple[int, int]:
    # A DistributedSampler's positions are over all ranks, which must then have one key.
    share = _share(sampler_info, dataset) if sampler_info.distributed is None else 0
    return derive(seed, epoch, SeedDomain.SAMPLES, share), derive(seed, epoch, SeedDomain.STREAM)


def _share(sampler_info: SamplerInfo, dataset: object) -> int:
    """What tells this rank's seeds from those of the ranks that get other data."""
    if _is_read_by_every_rank(dataset):
        return 0
    return sampler_info.share(dataset if isinstance(dataset, IterableDataset) else None)


def _is_read_by_every_rank(dataset: object) -> bool:
    """Accelerate's wrapper reads a whole stream and keeps a share, so all ranks must draw alike."""
    kind = type(dataset)
    return (kind.__module__, kind.__name__) == ("accelerate.data_loader", "IterableDatasetShard")
