"""`EpochCounter`, which knows the number of a loader's next epoch."""

from stoker.sampling.sampler_info import SamplerInfo


class EpochCounter:
    """Counts a loader's epochs up, unless the user sets one on the loader or on its sampler."""

    def __init__(self, upcoming: int = 0) -> None:
        self.count = upcoming
        #: The sampler's epoch as this counter left it. Any other value is the user's choice.
        self._last_set: int | None = None

    def upcoming(self, sampler_info: SamplerInfo, *, seeded: bool) -> int:
        """Returns the number of the next epoch."""
        if sampler_info.epoch is not None and (
            not seeded or sampler_info.epoch.read() != self._last_set
        ):
            return sampler_info.epoch.read()
        return self.count

    def set(self, sampler_info: SamplerInfo, epoch: int) -> None:
        """Chooses the next epoch, and tells the sampler."""
        self.count = epoch
        self._last_set = epoch
        if sampler_info.epoch is not None:
            sampler_info.epoch.write(epoch)

    def take(self, sampler_info: SamplerInfo, *, seeded: bool) -> int:
        """Returns the number of an epoch that is beginning, and counts it."""
        epoch = self.upcoming(sampler_info, seeded=seeded)
        self.set(sampler_info, epoch)
        self.count = epoch + 1
        return epoch
