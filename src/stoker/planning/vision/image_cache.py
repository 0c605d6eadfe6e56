"""What the cache keeps of an image file: its pixels, or if those do not fit, a JPEG's index."""

import functools
import hashlib
import io
import marshal
import os
import pickle
from collections.abc import Callable
from time import perf_counter
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile

from stoker.planning.caching import recording
from stoker.planning.caching.cache import Cache
from stoker.planning.caching.store import Entry
from stoker.planning.caching.versions import FileVersion, file_version
from stoker.planning.vision import jpeg, jpeg_crops
from stoker.planning.vision.images import Box, Images, Region, StoredImages
from stoker.transport.segments import Bytes

# The share of an image's pixels that its index takes, with some to spare.
_INDEX_SHARE = 0.013


class _Header(NamedTuple):
    """An entry's header. The body has the pixels, a byte a channel, or is empty."""

    #: The file's version, Pillow's settings and the transforms' options.
    version: tuple[Any, ...]
    seconds: float
    shape: tuple[int, int, int]
    #: Beside pixels, the pickled `info` if it is kept. Otherwise the index.
    data: bytes


class ImageCache:
    """One pipeline's part of a loader's cache."""

    def __init__(
        self, cache: Cache, what: str, number: int, *, options: str, keeps_info: bool, indexes: bool
    ) -> None:
        """`what` describes the images. With `indexes`, the pipeline begins by cropping them."""
        self.cache = cache
        self.what = what
        self.keeps_info = keeps_info
        self.indexes = indexes
        self._prefix = b"image %d " % number
        self._options = options
        self._images_seen = 0
        self._bytes_seen = 0

    def find(self, source: Any) -> "CachedFile | None":
        """Looks up a path, an open file or a `BytesIO`. Returns None for a pipe or a device."""
        version: FileVersion | None = ()
        if type(source) is io.BytesIO:
            name = b"\0" + hashlib.sha256(source.getvalue()).digest()
        else:
            is_open = type(source) is io.BufferedReader and type(source.raw) is io.FileIO
            path = source.name if is_open else source
            version = file_version(source.fileno() if is_open else source)
            if not version or isinstance(path, int):
                return None
            name = os.fsencode(path)
        settings = repr((ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS))
        return CachedFile(self, self._prefix + name, (version or (), settings, self._options))

    def find_all(self, sources: list[Any]) -> "CachedBatch | None":
        """Looks up several files. Returns None unless each one's pixels are stored in one piece."""
        found = []
        for source in sources:
            file = self.find(source)
            if file is None or (pixels := file.stored_pixels()) is None:
                return None
            found.append(pixels)
        return CachedBatch(self, found)

    def has_room_for_pixels(self, size: int) -> bool:
        """Returns whether an image fits, with room left for the indexes of the unseen files."""
        self._images_seen += 1
        self._bytes_seen += size
        store = self.cache.store
        unseen = max(self.cache.samples - len(store) - 1, 0) if self.indexes else 0
        reserved = unseen * _INDEX_SHARE * self._bytes_seen / self._images_seen
        return store.has_room(size + int(reserved))


class CachedBatch:
    """One read of several files, whose pixels are all in the cache."""

    def __init__(self, owner: ImageCache, found: list[tuple[Entry, _Header]]) -> None:
        self._owner = owner
        self._found = found
        rows = [(entry.offset, *header.shape) for entry, header in found]
        offsets, heights, widths, channels = np.array(rows, np.int64).T
        memory = np.frombuffer(owner.cache.store.memory, np.uint8)
        #: Views of the store, so call `confirm` after reading them.
        self.images = StoredImages(memory, int(channels[0]), offsets, heights, widths)

    def confirm(self) -> bool:
        """Returns whether no image has been overwritten meanwhile, and if so counts the hits."""
        cache = self._owner.cache
        if not all([cache.store.is_intact(entry) for entry, _ in self._found]):
            return False
        for entry, header in self._found:
            cache.count_hit(self._owner.what, len(entry.body), header.seconds)
        return True


class CachedFile:
    """One read of a file through the cache."""

    def __init__(
        self, owner: ImageCache, key: bytes, version: tuple[FileVersion, str, str]
    ) -> None:
        self._owner = owner
        self._cache = owner.cache
        self._store = owner.cache.store
        self._key = key
        self._version = version
        self._entry = None if recording.is_dry_run() else self._store.get(key)
        self._header = self._entry and _Header(*marshal.loads(self._entry.header))
        if self._entry and self._header and self._header.version != version:
            self._store.discard(self._entry)
            self._entry = None
            self._header = None
        self._wants_index = False

    def images(self, make_again: Callable[[], Images]) -> Images | None:
        """Returns the stored image, if there is one, of which only the part in use will be read.

        It must be read at once, as its room is reused when the file changes.
        """
        if self._entry is None or self._header is None or not self._entry.body:
            return None
        shape = self._header.shape
        read = functools.partial(self._read, self._entry, shape, make_again)
        return self._as_hit(Images(read, 0, shape, (shape[1] * 4, 4, 1)))

    def stored_pixels(self) -> tuple[Entry, _Header] | None:
        """Returns the entry and its header, if the pixels are stored in one piece."""
        if self._entry is None or self._header is None or not self._entry.body:
            return None
        return None if self._entry.offset is None else (self._entry, self._header)

    def copied_images(self) -> Images | None:
        """Returns a copy of the stored image, if there is one, which the user's code may keep."""
        if self._entry is None or self._header is None or not self._entry.body:
            return None
        pixels = np.frombuffer(self._entry.body, np.uint8).copy()
        if not self._store.is_intact(self._entry):
            self._header = None
            return None
        _, width, channels = shape = self._header.shape
        images = Images(pixels, 0, shape, (width * channels, channels, 1))
        images.can_wait = True
        return self._as_hit(images)

    def check_version(self, stream: IO[bytes]) -> None:
        """Forgets the index if the file that has been read is no longer the one that was found."""
        if self._header and self._version[0] and file_version(stream.fileno()) != self._version[0]:
            self._header = None

    def wants_pixels(self, size: int) -> bool:
        """Returns whether to `store` an image of this many bytes. If not, it counts the read."""
        if self._header is not None:  # It has the index.
            self._cache.count_hit(self._owner.what, size, self._header.seconds)
            return False
        if recording.is_dry_run() or self._owner.has_room_for_pixels(size):
            return True
        self._cache.count_miss(self._owner.what, size)
        self._wants_index = self._owner.indexes and self._store.has_room(int(size * _INDEX_SHARE))
        return False

    def store(self, images: Images, start: float) -> None:
        """Stores the image that has been in the making since `start`."""
        pixels = images.to_array().ravel()
        info = pickle.dumps(images.info) if self._owner.keeps_info else b""
        shape = images.height, images.width, images.channels
        seconds = perf_counter() - start
        header = marshal.dumps(tuple(_Header(self._version, seconds, shape, info)))
        what = self._owner.what
        if not recording.leave_to_recorder(self._key, what, seconds, header, pixels.data):
            self._cache.count_miss(what, len(pixels))
            self._store.put(self._key, header, pixels.data)

    def decode_crop(self, file: jpeg.File, box: Box) -> Region | None:
        """Does what `jpeg_crops.decode` does, and uses or stores the file's index."""
        if self._header is not None:
            return jpeg_crops.decode(file, box, jpeg_crops.Index(file, self._header.data))
        if not (self._wants_index and jpeg_crops.can_splice(file)):
            return jpeg_crops.decode(file, box)
        region = jpeg_crops.decode(file, box, index := jpeg_crops.Index(file))
        if index.is_filled:
            # On average, a crop steps over about half of a file.
            shape = file.height, file.width, 3
            header = _Header(self._version, index.seconds / 2, shape, index.words.tobytes())
            self._store.put(self._key, marshal.dumps(tuple(header)))
        return region

    def _as_hit(self, images: Images) -> Images:
        assert self._entry is not None
        assert self._header is not None
        self._cache.count_hit(self._owner.what, len(self._entry.body), self._header.seconds)
        if self._header.data:
            images.info = pickle.loads(self._header.data)
        return images

    def _read(
        self,
        entry: Entry,
        shape: tuple[int, int, int],
        make_again: Callable[[], Images],
        box: Box,
        out: Bytes | None,
    ) -> Region:
        _, width, channels = shape
        pixels = np.empty(4 * box.height * box.width, np.uint8) if out is None else out
        packed = pixels.view(np.uint32).reshape(1, box.height, box.width)
        stored = np.frombuffer(entry.body, np.uint8)
        images = Images(stored, 0, shape, (width * channels, channels, 1))
        images.crop(*box)
        images.pack_into(packed)
        if not self._store.is_intact(entry):  # Another process has found it outdated.
            images = make_again()
            if (images.height, images.width, images.channels) != shape:
                raise OSError("an image's file changed while it was being read")
            images.crop(*box)
            images.pack_into(packed)
        return Region(pixels, 0, 4 * box.width)
