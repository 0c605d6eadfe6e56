"""What each worker process does with the loader's options, in torch's order."""

import functools
import random
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field
from typing import Any

import numpy.random
import torch

from stoker import _torch
from stoker.fetching import datapipes
from stoker.fetching.call_pool import CallPool, new_call_pool
from stoker.fetching.collation import redirect_torch_collation
from stoker.fetching.fetchers import FetchSpec
from stoker.fetching.producer import (
    BatchProducer,
    Duty,
    WorkerContext,
    held_generators,
    with_globals,
)
from stoker.fetching.state_tracker import WorkerStateTracker
from stoker.fetching.worker_state import WorkerState
from stoker.planning.planner import Planner
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import GLOBALS, States
from stoker.runtime.report_hooks import CopiedGenerators, StreamDigest, pack_errors
from stoker.runtime.torch_modes import TorchModes
from stoker.sampling.sampler_info import group_rank_and_world
from stoker.transport.sender import Sender


def seed_global_generators(base_seed: int, worker: int) -> None:
    """Seed `random`, torch and NumPy, as torch's worker of this number does when it starts."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    numpy.random.seed(numpy.random.SeedSequence(entropy).generate_state(4))


@dataclass(frozen=True)
class Briefing:
    """What changes from one epoch to the next."""

    duty: Duty
    base_seed: int
    shared_seed: int | None
    #: Whether batches of this epoch have been delivered already.
    is_mid_epoch: bool


@dataclass
class WorkerSpec:
    recipe: FetchSpec
    briefing: Briefing
    #: Where each worker begins.
    marks: list[WorkerState]
    #: The dataset's generators, as the trainer found them. Only a forked worker is given them.
    held: DiscoveredGenerators | None
    #: The states of the dataset's generators when the first workers started.
    inherited: States
    worker_init_fn: Callable[[int], None] | None
    #: If there is a plan. Each worker makes its own, after `worker_init_fn` has had its way.
    planner: Planner | None
    cache_bytes: int
    doubts_stream: bool
    doubts_generators: bool
    concurrency: int = 0
    looks_ahead: bool = False
    #: Batches that a replacement reads one sample at a time, to find which one crashes.
    careful: int = 0
    #: For a replacement, those that the first workers inherited.
    modes: TorchModes | None = None
    rank_and_world: tuple[int, int] = field(default_factory=group_rank_and_world)

    def set_up(self, worker: int, pool: Sender, board: MutableSequence[int]) -> None:
        self._worker, self._pool, self._board = worker, pool, board
        self._runway: CallPool | None = None
        self._marker: WorkerStateTracker | None = None
        self._generators: DiscoveredGenerators | None = None
        states = self.marks[worker].get("generators", {})
        self._unrestored = {name: state for name, state in states.items() if name not in GLOBALS}
        base_seed, dataset = self.briefing.base_seed, self.recipe.dataset
        if self.modes is not None:
            self.modes.restore()
        if self.inherited:
            self.held = held_generators(self.recipe, self.held)
            self.held.write(self.inherited)
        seed_global_generators(base_seed, worker)
        self._take(self.briefing)
        _torch.redirect_shared_storage(pool.storage)
        redirect_torch_collation(pool)
        rank, world = self.rank_and_world
        datapipes.shard_pipe(dataset, worker * world + rank, len(self.marks) * world)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)

    def shift(self, briefing: Briefing | None) -> BatchProducer:
        is_first, recipe = briefing is None, self.recipe
        if briefing is not None:
            self._take(briefing)
        # The same object in every epoch, as the marker is.
        if self._generators is None:
            self._generators = with_globals(held_generators(recipe, self.held))
        else:
            self._generators.refresh()
        generators = self._generators
        post = WorkerContext(self._pool, lambda: generators, self._worker, board=self._board)
        post.marker = self._marker
        post.unrestored = self._unrestored
        post.is_mid_epoch = self.briefing.is_mid_epoch
        mark, duty = self.marks[self._worker] if is_first else {}, self.briefing.duty
        if is_first and self.inherited and self.doubts_generators and not mark:
            post.witnesses.append(CopiedGenerators(recipe, generators, self.inherited))
        if self.concurrency:
            self._runway = self._runway or new_call_pool(recipe.dataset, self.concurrency)
            post.runway = self._runway
        post.careful = self.careful * is_first
        if duty.skips:
            post.witnesses.append(functools.partial(pack_errors, self._worker))
        digest = (
            StreamDigest(recipe.dataset) if self.doubts_stream and is_first and not mark else None
        )
        if digest is not None:
            post.witnesses.append(digest)
        shift = BatchProducer(recipe, self._planned(post), duty, post, mark)
        self._marker = post.marker
        if digest is not None and shift.stream is not None:
            shift.stream.observer = digest.observe
        return shift

    def _take(self, briefing: Briefing) -> None:
        self.briefing, dataset = briefing, self.recipe.dataset
        datapipes.seed_pipe(dataset, briefing.shared_seed)
        seed, watched = briefing.base_seed + self._worker, self.recipe.is_stream
        _torch.set_worker_info(self._worker, len(self.marks), seed, dataset, watched=watched)

    def _planned(self, post: WorkerContext) -> Any:
        plan = self.planner.plan(self.recipe, self.cache_bytes) if self.planner else ""
        if isinstance(plan, str):
            return None
        if self.planner is not None and self.planner.cache is not None:
            post.witnesses.append(self.planner.cache.witness)
        return functools.partial(plan.fetcher, self._pool, None)
