"""`EpochManager`, which begins each epoch: anew, with torch's draws, or from a loaded state."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple, TypeVar

from torch.utils.data import IterableDataset

from stoker._types import UserDataset
from stoker.checkpoint.epoch_counter import EpochCounter
from stoker.checkpoint.open_iterators import OpenIterators
from stoker.checkpoint.progress import EpochProgress
from stoker.checkpoint.state_format import Position, StateBody, is_of_main_process, saved_selection
from stoker.config import LoaderConfig
from stoker.diagnostics.data_warnings import WarnOnce
from stoker.diagnostics.stats import StatsAccumulator
from stoker.fetching.config import EpochConfig, SeedKeys
from stoker.fetching.datapipes import PipeSeeder, is_iter_pipe, seed_pipe
from stoker.fetching.held_generators import find_held_generators, with_globals
from stoker.objects.selection import selection_checksum
from stoker.planning.attributes import instance_dict
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import GeneratorStates
from stoker.randomness.seeds import SeedDomain, derive
from stoker.sampling import cursor_factory
from stoker.sampling.array_cursors import SeekableCursor
from stoker.sampling.cursor import Cursor, EndlessCursor
from stoker.sampling.orders import draw_seed
from stoker.sampling.sampler_info import SamplerInfo

T = TypeVar("T")

_SHARE_OF_TIME = 0.01
_MAX_PAUSE = 0.1


class _BeforeBegin(NamedTuple):
    """What `begin` changes, kept so that an `iter()` that fails can be undone."""

    sampler_info: SamplerInfo
    epoch: int
    loaded: StateBody | None
    progress: EpochProgress | None


class EpochManager:
    """Draws the seeds and opens the sampler for each of one loader's epochs."""

    def __init__(self, epoch: int = 0) -> None:
        self.counter = EpochCounter(epoch)
        self.warner = WarnOnce()
        self.open_iterators = OpenIterators(self.warner)
        #: The epoch of the iterator that was made or used last.
        self.progress: EpochProgress | None = None
        #: If this is a list, every epoch's totals are added to it.
        self.all_stats: list[StatsAccumulator] | None = None
        #: The latest argument of the loader's `set_epoch`.
        self.announced_epoch: int | None = None
        #: Whether `iter()` is running, when no consistent state can be saved.
        self.is_starting = False

        #: A loaded state whose epoch has delivered nothing yet, and whether another rank saved it.
        self.loaded: StateBody | None = None
        self.is_from_other_rank = False
        #: The epoch that was asked for instead of the loaded one.
        self.requested_epoch: int | None = None
        #: The loaded states of the dataset's generators, until those are known to exist.
        self.unrestored: GeneratorStates = {}

        self._pipe_seeder: PipeSeeder | None = None
        self._held_generators: DiscoveredGenerators | None = None
        #: What was searched last, and until when it is taken to hold no generator.
        self._empty_search: tuple[tuple[int, ...], float] = (), 0.0
        self._selection: int | None = None
        self._before_begin: _BeforeBegin | None = None

    @property
    def loaded_position(self) -> Position | None:
        """The position of the loaded state, if there is one and it was saved within an epoch."""
        return None if self.loaded is None else self.loaded["position"]

    def held_generators(self, config: LoaderConfig) -> DiscoveredGenerators:
        """Returns the generators that the dataset and the `collate_fn` hold now."""
        start = perf_counter()
        found = find_held_generators(config.dataset, config.collate_fn, self._held_generators)
        self._held_generators = found
        pause = 0 if found else min((perf_counter() - start) / _SHARE_OF_TIME, _MAX_PAUSE)
        self._empty_search = _identities(config), start + pause
        return found

    def holds_no_generator(self, config: LoaderConfig) -> bool:
        """Returns whether a search found none so recently that very short epochs may go by it."""
        subject, holds_until = self._empty_search
        return perf_counter() < holds_until and subject == _identities(config)

    def all_generators(self, config: LoaderConfig) -> DiscoveredGenerators:
        """Returns the held generators and the global ones."""
        return with_globals(self.held_generators(config))

    def selection(self, dataset: UserDataset, *, anew: bool) -> int:
        """Returns the checksum of the dataset's split. It reads all indices, so it is kept."""
        if self._selection is None or anew:
            self._selection = selection_checksum(dataset)
        return self._selection

    def take_unrestored(self) -> GeneratorStates:
        """Returns `unrestored`, and empties it."""
        unrestored = self.unrestored
        self.unrestored = {}
        return unrestored

    def run_iter(self, start: Callable[[], T]) -> T:
        """Runs the work of `iter()`. After an error or an interrupt, the same epoch comes next."""
        requested_epoch = self.requested_epoch
        try:
            self.is_starting = True
            return start()
        except BaseException:
            if (before := self._before_begin) is not None:
                self.loaded = before.loaded
                self.progress = before.progress
                self.counter.set(before.sampler_info, before.epoch)
            self.requested_epoch = requested_epoch
            raise
        finally:
            self._before_begin = None
            self.is_starting = False

    def begin(self, config: LoaderConfig, previous: EpochProgress | None = None) -> EpochProgress:
        """Begins an epoch. `previous` is the last epoch of workers that go on into this one."""
        sampler_info = SamplerInfo(config.index_sampler)
        seed = config.seed
        loaded = self.loaded
        position = self.loaded_position
        epoch = self.counter.upcoming(sampler_info, seeded=seed is not None)
        self._before_begin = _BeforeBegin(sampler_info, epoch, loaded, self.progress)
        self._selection = None
        if position and (seed is not None or sampler_info.epoch is None):
            self.counter.set(sampler_info, position["epoch"])

        progress = self._new_progress(config, sampler_info)
        saved = [] if loaded is None or is_of_main_process(loaded) else loaded["marks"]
        workers = progress.config.num_workers
        progress.set_worker_states((saved + [{}] * workers)[:workers])
        if seed is not None:
            _derive_seeds(progress, config.dataset, seed)
        elif position:
            progress.config = progress.config._replace(shared_seed=position["shared_seed"])
            seed_pipe(config.dataset, position["shared_seed"])
        if self.unrestored:
            self._restore_held_generators(config, is_mid_epoch=bool(position))

        if loaded is not None and position:
            self._resume(progress, loaded, position)
        elif seed is not None:
            progress.cursor.open()
        elif previous is not None:
            self._draw_seeds(progress, config, previous.config.base_seed)
        else:
            self._draw_seeds(progress, config, None if loaded is None else loaded["base_seed"])

        if any("abandoned" in state for state in progress.delivered_states):
            self.warner.warn(
                "abandoned-stream",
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

    def reopen_sampler(self, progress: EpochProgress, config: LoaderConfig) -> None:
        """Opens the sampler a second time, as torch does once new workers have started."""
        if progress.reopens_sampler:
            progress.cursor.open()
            self._reseed_pipe(config)

    def end(self, progress: EpochProgress) -> None:
        """Moves a `DistributedSampler` on under `seed=`, so that a repeated epoch shows."""
        following = progress.epoch + 1
        is_counting = progress.config.seed_keys is not None and self.counter.count == following
        sampler = progress.sampler_info.distributed
        if is_counting and getattr(sampler, "epoch", None) == progress.epoch:
            self.counter.set(progress.sampler_info, following)

    def set_epoch(self, config: LoaderConfig, epoch: int) -> None:
        """Implements the loader's `set_epoch`."""
        if (position := self.loaded_position) is not None:
            self.requested_epoch = None if epoch == position["epoch"] else epoch
            if epoch == self.announced_epoch == position["epoch"]:
                return  # Loading has announced it, and has restored what followed from that.
        elif self.loaded is not None:
            self.loaded["epoch"] = epoch
        self.announce(config, epoch)
        if position is None:
            self.counter.set(SamplerInfo(config.index_sampler), epoch)

    def announce(self, config: LoaderConfig, epoch: int) -> None:
        """Calls the `set_epoch` of the sampler and of the dataset."""
        self.announced_epoch = epoch
        if self.loaded_position is None or self.requested_epoch is not None:
            SamplerInfo(config.index_sampler).set_epoch(epoch)
        if hasattr(type(config.dataset), "set_epoch"):
            config.dataset.set_epoch(epoch)

    def take_requested_epoch(self, config: LoaderConfig) -> int | None:
        """Returns the epoch that was asked for instead of the loaded one, if any.

        The sampler can ask only for a later one, as some frameworks count from 0 after a resume.
        """
        requested = self.requested_epoch
        self.requested_epoch = None
        if self.loaded is None or (position := self.loaded["position"]) is None:
            return None
        epoch = SamplerInfo(config.index_sampler).epoch
        saved = self.loaded["generators"].get("epoch", position["epoch"])
        if requested is None and self.progress is None and epoch and epoch.read() > saved:
            return epoch.read()
        return requested

    def skip_to_epoch(self, config: LoaderConfig, epoch: int) -> None:
        """Drops the loaded state for a requested epoch, and announces that epoch again."""
        self.loaded = None
        if self.announced_epoch == epoch:
            self.announce(config, epoch)
        self.counter.set(SamplerInfo(config.index_sampler), epoch)

    def load(self, body: StateBody, *, is_from_other_rank: bool) -> None:
        """Makes the next epoch begin from a state that is known to fit."""
        self.loaded = body
        self.is_from_other_rank = is_from_other_rank
        self.progress = None
        self.requested_epoch = None
        self.open_iterators.clear()
        states = {} if is_from_other_rank else body["generators"]
        self.unrestored = {
            name: state
            for name, state in states.items()
            if name.startswith(("dataset", "collate_fn"))
        }

    def _new_progress(self, config: LoaderConfig, sampler_info: SamplerInfo) -> EpochProgress:
        dataset = config.dataset
        seed = config.seed
        epoch = self.counter.take(sampler_info, seeded=seed is not None)
        epoch_config = EpochConfig(
            skip_errors=config.skip_errors,
            batch_size=config.batch_size or 1,
            seed_keys=None if seed is None else _seed_keys(seed, epoch, sampler_info, dataset),
            world_size=sampler_info.world_size,
            num_workers=max(config.num_workers, 1),
            is_persistent=config.persistent_workers,
        )
        cursor: Cursor
        if config.is_stream:
            cursor = EndlessCursor(config.batch_sampler)
        elif seed is None:
            cursor = cursor_factory.torch_cursor(sampler_info, dataset, batched=config.batched)
        else:
            key = derive(seed, epoch, SeedDomain.ORDER)
            cursor = cursor_factory.seeded_cursor(
                sampler_info, dataset, key, config.generator, batched=config.batched
            )
        if isinstance(cursor, SeekableCursor):
            # It has a copy of the sampler. Moving on now lets the user ask for this epoch again.
            self.counter.set(sampler_info, epoch + 1)
        return EpochProgress(
            epoch, epoch_config, cursor, sampler_info, self.warner, batched=config.batched
        )

    def _restore_held_generators(self, config: LoaderConfig, *, is_mid_epoch: bool) -> None:
        """Handles the generators that were made between loading and `iter()`, as by `set_epoch`."""
        held = self.held_generators(config)
        if is_mid_epoch:
            held.write(self.unrestored)
        else:
            self.unrestored = {n: state for n, state in self.unrestored.items() if n not in held}

    def _draw_seeds(
        self, progress: EpochProgress, config: LoaderConfig, base_seed: int | None
    ) -> None:
        """Takes torch's draws, in its order. Workers that go on already have a `base_seed`."""
        if base_seed is None:
            shared_seed = self._reseed_pipe(config)
            progress.cursor.open()
            base_seed = draw_seed(config.generator)
            progress.reopens_sampler = True
        else:
            progress.cursor.open()
            shared_seed = self._reseed_pipe(config)
        progress.config = progress.config._replace(base_seed=base_seed, shared_seed=shared_seed)

    def _resume(self, progress: EpochProgress, loaded: StateBody, position: Position) -> None:
        cursor = progress.cursor
        restore = cursor.restore_other_rank if self.is_from_other_rank else cursor.restore
        progress.resume(restore(position["cursor"]))
        progress.saved_selection = saved_selection(loaded, progress.sampler_info)
        progress.epoch = position["epoch"]
        progress.has_drawn = loaded["draws"]
        progress.next_worker = position["turn"]
        progress.delivered = position["delivered"]
        progress.skipped = 0 if self.is_from_other_rank else position["skipped"]
        if progress.config.seed_keys is None:
            base_seed = loaded["base_seed"]
            assert base_seed is not None  # Every state with a position has one.
            if self.is_from_other_rank:
                base_seed = derive(base_seed, progress.sampler_info.rank) >> 2
            progress.config = progress.config._replace(base_seed=base_seed)
        elif loaded["epoch"] > progress.epoch + 1:
            self.counter.set(progress.sampler_info, loaded["epoch"])

    def _reseed_pipe(self, config: LoaderConfig) -> int | None:
        self._pipe_seeder = self._pipe_seeder or PipeSeeder(config.dataset)
        return self._pipe_seeder.reseed(config.generator)


def _derive_seeds(progress: EpochProgress, dataset: UserDataset, seed: int) -> None:
    """Under `seed=`, derives the seeds that torch would draw."""
    share = _data_share(progress.sampler_info, dataset)
    base_seed = derive(seed, progress.epoch, SeedDomain.WORKERS, share) >> 2
    shared_seed = None
    if is_iter_pipe(dataset):
        shared_seed = derive(seed, progress.epoch, SeedDomain.PIPES) >> 1
        seed_pipe(dataset, shared_seed)
    progress.config = progress.config._replace(base_seed=base_seed, shared_seed=shared_seed)


def _seed_keys(seed: int, epoch: int, sampler_info: SamplerInfo, dataset: UserDataset) -> SeedKeys:
    # A DistributedSampler's positions are over all ranks, which must then have one key.
    share = _data_share(sampler_info, dataset) if sampler_info.distributed is None else 0
    return SeedKeys(
        own=derive(seed, epoch, SeedDomain.SAMPLES, share),
        shared=derive(seed, epoch, SeedDomain.STREAM),
    )


def _data_share(sampler_info: SamplerInfo, dataset: UserDataset) -> int:
    """Returns the number that tells this rank's seeds from those of ranks with other data."""
    kind = type(dataset)
    # Accelerate's wrapper reads a whole stream and keeps a share, so all ranks must draw alike.
    if (kind.__module__, kind.__name__) == ("accelerate.data_loader", "IterableDatasetShard"):
        return 0
    return sampler_info.share(dataset if isinstance(dataset, IterableDataset) else None)


def _identities(config: LoaderConfig) -> tuple[int, ...]:
    """Returns the `id`s of the dataset, of its attributes and of the `collate_fn`."""
    fields = instance_dict(config.dataset).values()
    return id(config.dataset), id(config.collate_fn), *map(id, fields)
