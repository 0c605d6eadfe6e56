"""`BatchedPrefix`, which fuses a batch's first steps although the user's transform follows them."""

import functools

import torch

from stoker.planning.vision.steps import Pending
from stoker.randomness.torch_adapter import TorchAdapter


class BatchedPrefix:
    """The tensors that the first steps give, if nothing else draws from torch in between.

    They were made with a copy of the generator. As each is taken, the real one makes the same
    draws, so the user's code finds it as it would have. If that code draws too, the rest are void.
    """

    def __init__(
        self, made: Pending, draws: list[int], generator: torch.Generator, *, is_seeded: bool
    ) -> None:
        """`draws` has the number for each image. With `is_seeded`, each has its own seed."""
        self._tensors = made.lookup.samples(made.images)
        self._draws = draws
        self._generator = generator
        self._is_seeded = is_seeded
        self._memory = TorchAdapter(generator).views
        #: The position that is due, and the generator's memory as the last one left it.
        self._expected = 0, self._read()
        self.is_void = self._memory is None

    def take(self, position: int) -> torch.Tensor | None:
        """Returns an image's tensor, or None if it has to be made anew."""
        if not self._is_seeded:
            self.is_void = self.is_void or (position, self._read()) != self._expected
            if self.is_void:
                return None
        _scratch(self._draws[position]).uniform_(generator=self._generator)
        self._expected = position + 1, self._read()
        return self._tensors[position]

    def _read(self) -> bytes:
        return b"".join(self._memory or ())


@functools.cache
def _scratch(draws: int) -> torch.Tensor:
    """Returns a tensor that takes this many words to fill. Nothing reads it."""
    with torch.inference_mode(False):
        return torch.empty(draws, dtype=torch.float32, device="cpu")
