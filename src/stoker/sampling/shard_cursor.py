"""`ShardCursor`, the cursor for a `ShardSampler` in a loader without `seed=`."""

import functools

from stoker._types import UserSampler
from stoker.randomness.generators import Generators
from stoker.sampling.array_cursors import ArrayCursor, Slicer
from stoker.sampling.cursor import CursorState, IndexBatch
from stoker.sampling.shard_sampler import ShardSampler, sharded


class ShardCursor(ArrayCursor):
    """Resumes a `ShardSampler` at its position, without computing the order before it."""

    def __init__(
        self, batch_sampler: UserSampler, sampler: ShardSampler, generators: Generators
    ) -> None:
        super().__init__(batch_sampler, functools.partial(sharded, sampler), generators)
        self._ranks = sampler.num_replicas

    def restore_other_rank(self, saved: CursorState) -> list[IndexBatch]:
        # Every rank has had as many samples, in batches of the same sizes.
        return self.restore(saved)

    def _seek(self, offset: int) -> Slicer:
        self._begin()
        self._slicer = Slicer(self._blocks(offset * self._ranks))
        return self._slicer
