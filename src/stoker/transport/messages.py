"""The messages between a worker's `Sender` and the main process's `Receiver`.

What is sent with every batch goes as plain tuples: pickle looks a class up at each end of each
message, which costs more than the rest of it.
"""

from typing import NamedTuple


class NewSegment(NamedTuple):
    """Announces a shared segment. Without a name, its descriptor follows on the channel."""

    key: int
    size: int
    name: str | None


#: Part of a segment: its key, a start and a size.
Span = tuple[int, int, int]


class Payload(NamedTuple):
    """One pickled value, with its large buffers beside it."""

    task: int
    pickled: bytes | Span
    buffers: list[Span | bytearray]
    #: Segments that the sender has unmapped.
    dropped: list[int]


#: The keys of the segments that a worker gets back, and of those that the user keeps for good.
SegmentReturns = tuple[list[int], list[int]]
