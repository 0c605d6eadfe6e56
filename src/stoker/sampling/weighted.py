"""`torch.multinomial`'s draws, in 8 bytes a weight and for any number of weights."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch.utils import data

from stoker.sampling.orders import BLOCK_SIZE, Block, counts

_BANDS = 48


def weighted(sampler: data.WeightedRandomSampler) -> Iterator[Block]:
    """Yields the order of a `WeightedRandomSampler`."""
    weights = sampler.weights
    count = sampler.num_samples
    replacement = sampler.replacement
    generator = sampler.generator or torch.default_generator
    is_usual = (
        type(weights) is torch.Tensor
        and (weights.dtype, weights.ndim, weights.device.type) == (torch.float64, 1, "cpu")
        and len(weights) >= (1 if replacement else count)
        and count > 0
    )
    if not is_usual:
        drawn = torch.multinomial(weights, count, replacement, generator=sampler.generator)
        yield drawn.cpu().numpy()
        return
    weights = weights.detach()
    low, high = weights.aminmax()
    if not (low >= 0 and 0 < high < float("inf")):
        # The two extremes are enough for torch to name the fault in its own words.
        torch.multinomial(torch.stack([low, high]), min(count, 2), replacement, generator=generator)
    if replacement and count > 1:
        yield from _with_replacement(weights, count, generator)
    else:
        yield from _without_replacement(weights, count, generator)


def _with_replacement(
    weights: torch.Tensor, count: int, generator: torch.Generator
) -> Iterator[Block]:
    """Looks uniform draws up in the cumulative distribution."""
    cumulative = weights.cumsum(0).numpy()
    cumulative /= cumulative[-1]
    cumulative[-1] = 1
    # torch takes every draw at the first pull. Move the generator that far, and replay a copy.
    replay = generator.clone_state()
    for size in counts(count, BLOCK_SIZE):
        torch.rand(size, dtype=torch.float64, generator=generator)
    for size in counts(count, BLOCK_SIZE):
        draws = torch.rand(size, dtype=torch.float64, generator=replay)
        yield cumulative.searchsorted(draws.numpy())


def _without_replacement(
    weights: torch.Tensor, count: int, generator: torch.Generator
) -> Iterator[Block]:
    """Gives the indices with the largest weight over an exponential draw, largest first."""
    scores = torch.empty_like(weights).exponential_(generator=generator)
    torch.div(weights, scores, out=scores)
    if count == 1:
        yield scores.argmax(0, keepdim=True).numpy()
        return
    given = 0
    if len(scores) > BLOCK_SIZE:
        for band in _descending(scores.numpy()):
            yield band[: count - given]
            given += len(band)
            if given >= count:
                return
    yield scores.topk(count).indices[given:].numpy()


def _descending(scores: np.typing.NDArray[np.float64]) -> Iterator[Block]:
    """Sorts a band of scores at a time, up to the first tie, whose order is `topk`'s own."""
    sample = np.sort(scores[:: len(scores) // 4096])[::-1]
    step = len(sample) // _BANDS
    for high, low in itertools.pairwise([np.inf, *sample[step::step], 0.0]):
        inside = scores > low
        inside &= scores <= high
        band = np.flatnonzero(inside)
        del inside
        band = band[scores[band].argsort()[::-1]]
        ranked = scores[band]
        if (ranked[1:] == ranked[:-1]).any():
            return
        yield band
