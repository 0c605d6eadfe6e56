"""Which epoch comes next."""

from stoker.sampling.layout import Layout


class Epochs:
    """They count up, unless the user sets one: on the loader, or on its sampler."""

    def __init__(self, upcoming: int = 0) -> None:
        self.counted = upcoming
        #: The sampler's epoch as we left it. Any other value is the user's choice.
        self._left: int | None = None

    def upcoming(self, layout: Layout, *, seeded: bool) -> int:
        if layout.epoch is not None and (not seeded or layout.epoch.read() != self._left):
            return layout.epoch.read()
        return self.counted

    def set(self, layout: Layout, epoch: int) -> None:
        self.counted = self._left = epoch
        if layout.epoch is not None:
            layout.epoch.write(epoch)

    def take(self, layout: Layout, *, seeded: bool) -> int:
        epoch = self.upcoming(layout, seeded=seeded)
        self.set(layout, epoch)
        self.counted = epoch + 1
        return epoch
