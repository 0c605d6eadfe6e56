"""What the two ends of the transport tell each other.

What is sent with every batch goes as plain tuples: pickle looks a class up at each end of each
message, which costs more than the rest of it.
"""

from typing import NamedTuple


class NewSegment(NamedTuple):
    """A new segment. Without a name, its descriptor follows on the channel."""

    key: int
    size: int
    name: str | None


#: Part of a segment: its key, a start and a size.
Span = tuple[int, int, int]


class Payload(NamedTuple):
    """One pickled value, with its large buffers beside it."""

    label: int
    pickled: bytes | Span
    buffers: list[Span | bytearray]
    #: Segments that the sender has unmapped.
    dropped: list[int]


#: The receiver's word on segments it was lent: those returned, and those the user keeps for good.
SegmentReturns = tuple[list[int], list[int]]
