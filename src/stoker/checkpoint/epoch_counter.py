"""Which epoch comes next."""

from stoker.sampling.sampler_info import SamplerInfo


class EpochCounter:
    """They count up, unless the user sets one: on the loader, or on its sampler."""

    def __init__(self, upcoming: int = 0) -> None:
        self.counted = upcoming
        #: The sampler's epoch as we left it. Any other value is the user's choice.
        self._left: int | None = None

    def upcoming(self, sampler_info: SamplerInfo, *, seeded: bool) -> int:
        if sampler_info.epoch is not None and (
            not seeded or sampler_info.epoch.read() != self._left
        ):
            return sampler_info.epoch.read()
        return self.counted

    def set(self, sampler_info: SamplerInfo, epoch: int) -> None:
        self.counted = self._left = epoch
        if sampler_info.epoch is not None:
            sampler_info.epoch.write(epoch)

    def take(self, sampler_info: SamplerInfo, *, seeded: bool) -> int:
        epoch = self.upcoming(sampler_info, seeded=seeded)
        self.set(sampler_info, epoch)
        self.counted = epoch + 1
        return epoch
