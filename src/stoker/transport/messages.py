"""What the two ends of the transport tell each other."""

from typing import NamedTuple


class Offer(NamedTuple):
    """A new segment. Without a name, its descriptor follows on the channel."""

    key: int
    size: int
    name: str | None


class Span(NamedTuple):
    """Part of a segment."""

    key: int
    start: int
    size: int


class Parcel(NamedTuple):
    """One pickled value, with its large buffers beside it."""

    label: int
    pickled: bytes | Span
    buffers: list[Span | bytearray]
    #: Segments that the sender has unmapped.
    dropped: list[int]


class Settlement(NamedTuple):
    """The receiver's word on the segments that it was lent."""

    returned: list[int]
    #: These are the user's for good.
    kept: list[int]
