"""`WorkerSpec`: what a worker process does with the loader's options, in torch's order."""

import functools
import random
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field

import numpy.random
import torch

from stoker import _torch
from stoker.fetching import datapipes
from stoker.fetching.call_pool import CallPool, new_call_pool
from stoker.fetching.collation import redirect_torch_collation
from stoker.fetching.config import EpochConfig, FetchSpec
from stoker.fetching.held_generators import find_held_generators, with_globals
from stoker.fetching.producer import BatchProducer, WorkerContext
from stoker.fetching.report import ReportHook
from stoker.fetching.state_tracker import WorkerStateTracker
from stoker.fetching.worker_state import WorkerState
from stoker.planning.caching.cache import Cache
from stoker.planning.planner import Planner
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import GLOBAL_NAMES, GeneratorStates
from stoker.runtime.producer_factory import make_producer
from stoker.runtime.report_hooks import CopiedGenerators, StreamDigest, pack_errors
from stoker.runtime.torch_modes import TorchModes
from stoker.sampling.sampler_info import group_rank_and_world
from stoker.transport.sender import Sender


def seed_global_generators(base_seed: int, worker: int) -> None:
    """Seeds `random`, torch and NumPy, as torch's worker of this number does when it starts."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    numpy.random.seed(numpy.random.SeedSequence(entropy).generate_state(4))


@dataclass
class WorkerSpec:
    """The work of a loader's worker processes. Each calls `set_up` on its own copy."""

    fetch_spec: FetchSpec
    epoch: EpochConfig
    #: The state at which each worker begins.
    states: list[WorkerState]
    #: The dataset's generators, as the main process found them. Only a forked worker gets them.
    held_generators: DiscoveredGenerators | None
    #: The states of those generators when the first workers started.
    inherited_states: GeneratorStates
    worker_init_fn: Callable[[int], None] | None
    #: Set if the dataset compiles. Each worker makes its own plan, after `worker_init_fn`.
    planner: Planner | None
    cache: Cache | None
    #: Whether to report what `DataChecks` needs to find a repeated stream, and a copied generator.
    checks_stream: bool
    checks_generators: bool
    concurrency: int = 0
    reads_ahead: bool = False
    #: How many batches a replacement reads one sample at a time, to find which one crashes.
    isolated_batches: int = 0
    #: For a replacement, the modes that the first workers inherited.
    torch_modes: TorchModes | None = None
    rank_and_world: tuple[int, int] = field(default_factory=group_rank_and_world)

    def set_up(self, worker: int, pool: Sender, status: MutableSequence[int]) -> None:
        """Prepares this process as torch prepares a worker, and calls `worker_init_fn`."""
        self._worker = worker
        self._pool = pool
        self._status = status
        self._call_pool: CallPool | None = None
        self._tracker: WorkerStateTracker | None = None
        self._generators: DiscoveredGenerators | None = None
        saved = self.states[worker].get("generators", {})
        self._unrestored = {name: s for name, s in saved.items() if name not in GLOBAL_NAMES}
        if self.torch_modes is not None:
            self.torch_modes.restore()
        if self.inherited_states:
            self.held_generators = self._find_held_generators()
            self.held_generators.write(self.inherited_states)
        seed_global_generators(self.epoch.base_seed, worker)
        self._enter(self.epoch)
        _torch.redirect_shared_storage(pool.storage)
        redirect_torch_collation(pool)
        rank, world = self.rank_and_world
        shards = len(self.states) * world
        datapipes.shard_pipe(self.fetch_spec.dataset, worker * world + rank, shards)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)

    def begin_epoch(self, epoch_config: EpochConfig | None) -> BatchProducer:
        """Returns the producer for a later epoch, or with None for the first."""
        dataset = self.fetch_spec.dataset
        is_first_epoch = epoch_config is None
        if epoch_config is not None:
            self._enter(epoch_config)
        state = self.states[self._worker] if is_first_epoch else {}
        is_fresh = is_first_epoch and not state
        # The same object in every epoch, as the tracker is.
        if self._generators is None:
            self._generators = with_globals(self._find_held_generators())
        else:
            self._generators.refresh()
        generators = self._generators

        hooks: list[ReportHook] = []
        if is_fresh and self.inherited_states and self.checks_generators:
            hooks.append(CopiedGenerators(dataset, generators, self.inherited_states))
        if self.epoch.skip_errors:
            hooks.append(functools.partial(pack_errors, self._worker))
        digest = StreamDigest(dataset) if is_fresh and self.checks_stream else None
        if digest is not None:
            hooks.append(digest)
        if self.concurrency and self._call_pool is None:
            self._call_pool = new_call_pool(dataset, self.concurrency)
        context = WorkerContext(
            self._pool,
            lambda: generators,
            self._worker,
            status=self._status,
            call_pool=self._call_pool,
            isolated_batches=self.isolated_batches if is_first_epoch else 0,
            unrestored=self._unrestored,
            tracker=self._tracker,
            report_hooks=hooks,
        )
        producer = self._make_producer(context, state)
        self._tracker = context.tracker
        if digest is not None and producer.stream is not None:
            producer.stream.observer = digest.observe
        return producer

    def _find_held_generators(self) -> DiscoveredGenerators:
        spec = self.fetch_spec
        return find_held_generators(spec.dataset, spec.collate_fn, self.held_generators)

    def _enter(self, epoch: EpochConfig) -> None:
        """Seeds a DataPipe for an epoch, and sets what `get_worker_info()` returns in it."""
        self.epoch = epoch
        spec = self.fetch_spec
        datapipes.seed_pipe(spec.dataset, epoch.shared_seed)
        seed = epoch.base_seed + self._worker
        workers = len(self.states)
        _torch.set_worker_info(self._worker, workers, seed, spec.dataset, watched=spec.is_stream)

    def _make_producer(self, context: WorkerContext, state: WorkerState) -> BatchProducer:
        spec = self.fetch_spec
        planned = None if self.planner is None else self.planner.plan(spec, self.cache)
        plan = None if isinstance(planned, str) else planned
        return make_producer(spec, self.epoch, context, state, plan=plan, cache=self.cache)
