"""What each worker process does with the loader's options, in torch's order."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy.random  # NumPy would import it lazily, in each worker anew.
import torch

from stoker import _torch
from stoker.fetching import datapipes
from stoker.fetching.collation import redirect_torch_collation
from stoker.fetching.fetchers import Fetcher, Recipe, plain_fetcher
from stoker.planning.planner import Planner
from stoker.transport.sender import Sender


@dataclass
class WorkerJob:
    recipe: Recipe
    workers: int
    base_seed: int
    shared_seed: int | None
    worker_init_fn: Callable[[int], None] | None
    #: If there is a plan. Each worker makes its own, after `worker_init_fn` has had its way.
    planner: Planner | None
    cache_bytes: int
    rank_and_world: tuple[int, int] = field(default_factory=datapipes.rank_and_world)

    def set_up(self, worker: int, pool: Sender) -> None:
        seed, dataset = self.base_seed + worker, self.recipe.dataset
        random.seed(seed)
        torch.manual_seed(seed)
        entropy = [worker, self.base_seed & 0xFFFFFFFF, self.base_seed >> 32, 0]
        numpy.random.seed(numpy.random.SeedSequence(entropy).generate_state(4))
        self.reseed(self.shared_seed)
        _torch.set_worker_info(worker, self.workers, seed, dataset)
        _torch.redirect_shared_storage(pool.storage)
        redirect_torch_collation(pool)
        rank, world = self.rank_and_world
        datapipes.shard_pipe(dataset, worker * world + rank, self.workers * world)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)

    def fetcher(self, pool: Sender) -> Fetcher:
        plan = self.planner.plan(self.recipe, self.cache_bytes) if self.planner else ""
        if isinstance(plan, str):
            return plain_fetcher(self.recipe, pool)
        return plan.fetcher(pool, None)

    def reseed(self, shared_seed: int | None) -> None:
        datapipes.seed_pipe(self.recipe.dataset, shared_seed)
