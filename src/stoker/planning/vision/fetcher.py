"""Running an image plan: a batch at once where every sample takes the same draws, else in turn."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from stoker.fetching.collation import Collate, bind
from stoker.fetching.config import FetchSpec
from stoker.fetching.sample_loop import FunctionDataset, SampleLoop
from stoker.planning.source import as_block, within
from stoker.planning.vision.nodes import Chosen, Node
from stoker.planning.vision.random_sources import drawing_in_turn
from stoker.planning.vision.runner import Rows
from stoker.planning.vision.steps import for_user
from stoker.planning.worker_state import WorkerState
from stoker.sampling.cursor import to_user_indices
from stoker.transport.pool import Pool


class ImageFetcher:
    """One worker's. `generator` is the one that torchvision would draw from there."""

    def __init__(
        self,
        spec: FetchSpec,
        root: Node,
        pool: Pool,
        generator: torch.Generator,
        sample_loop: SampleLoop,
        *,
        collated: bool,
        is_full: bool,
        checks_samples: bool,
        lock: AbstractContextManager[Any],
        state: WorkerState | None,
    ) -> None:
        self._checks_samples = checks_samples
        self._state = state
        self._spec = spec
        self._root = root
        self._pool = pool
        self._collated = collated
        self._collate_fn = bind(spec.collate_fn, pool, as_worker=spec.as_worker)
        self._generator = generator
        self._is_full = is_full
        self._lock = lock
        self._sample_loop = sample_loop

    @property
    def _collate(self) -> Collate:
        return self._collate_fn if self._state is None else self._state.collate(self._collate_fn)

    def fetch(self, indices: Any) -> Any:
        with self._lock:
            started = self._at_once(indices)
        return self._in_turn(to_user_indices(indices)) if started is None else started()

    def _at_once(self, indices: Any) -> Callable[[], Any] | None:
        """Do all but the last step, and return that. None if the samples must go in turn."""
        try:
            leaf, block = self._root.locate_all(as_block(indices))
            if leaf.runner.reader is not None or leaf.target_transform is not None:
                return None
            pixels = leaf.source.pixels()
            labels = leaf.source.labels(block)
            places = within(block, len(pixels))
        except Exception:
            return None  # Nothing has been drawn. In turn, a bad index fails where it stands.
        seeds = self._sample_loop.seeds
        pending = leaf.runner.whole_batch.run(pixels, places, self._generator, seeds)
        if pending is None:
            return None
        if not self._collated:
            samples = list(zip(pending.lookup.samples(pending.images), labels, strict=True))
            return lambda: self._sample_loop.collate(self._collate, samples)
        collated = self._sample_loop.collate(self._collate, tuple(labels))
        rows = Rows(len(labels), self._pool, as_bytes=self._spec.sends_bytes)
        write = rows.writer(pending)
        assert write is not None
        batch = rows.finished([rows.batch, collated])

        def finish() -> Any:
            write()
            return batch

        return finish

    def _has(self, node: Node) -> bool:
        """Whether the dataset still has `node` as it was planned."""
        return not self._checks_samples or node.is_unchanged()

    def _in_turn(self, indices: Any) -> Any:
        sample_loop = self._sample_loop
        node = self._root
        indices = list(indices)
        sample_loop.indices = indices
        if not sample_loop.skip_errors:
            while isinstance(node, Chosen) and isinstance(node.inner, Chosen) and self._has(node):
                # A Subset of a Subset looks all of a batch's indices up before it reads a sample.
                indices = [node.dataset.indices[index] for index in indices]
                node = node.inner
        rows = Rows(len(indices), self._pool, as_bytes=self._spec.sends_bytes)
        finish = rows.write if self._collated else for_user

        def sample(index: Any) -> Any:
            return node.sample(index, rng, finish, self._checks_samples)

        alone = self._is_full and not self._checks_samples and sample_loop.seeds is None
        with drawing_in_turn(self._generator, len(indices), alone=alone) as rng:
            samples = sample_loop.each(FunctionDataset(sample), indices)
        samples = sample_loop.without_skipped(samples)
        if rows.is_full and not sample_loop.failed:
            labels = sample_loop.collate(self._collate, tuple(label for _, label in samples))
            return rows.finished([rows.batch, labels])
        # A dataset that has replaced a planned one may give samples of any form.
        samples = [
            (rows.image(sample[0]), sample[1])
            if type(sample) is tuple and len(sample) == 2
            else sample
            for sample in samples
        ]
        return sample_loop.collate(self._collate, samples)
