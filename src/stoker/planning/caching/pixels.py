"""Keeping the pixels of an image that the user's code opens, and decodes only later.

The code gets the image that Pillow has opened. Only its first `load` is answered from the cache,
which leaves its attributes as Pillow's own left them.
"""

import io
import pickle
import sys
import weakref
from time import perf_counter
from typing import Any

from stoker.planning.attributes import module_of
from stoker.planning.caching.cache import Cache
from stoker.planning.caching.effects import is_library_code
from stoker.planning.caching.recording import HIDDEN, open_recorders
from stoker.planning.caching.versions import file_version

_WHAT = "the pixels of opened images"
_CLASSES = ("JpegImageFile", "PngImageFile")
# A smaller image is decoded as quickly as it is looked up.
_MIN_PIXELS = 64 * 64
_PLAIN = (int, bool, str, list, dict, type(None))


def open_image(cache: Cache, original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """The rule for `Image.open`."""
    image = original(*arguments, **keywords)
    kind = type(image)
    is_usual = module_of(image).startswith("PIL.") and kind.__name__ in _CLASSES
    if is_usual and type(image.fp) is io.BufferedReader and type(image.fp.name) is not int:
        is_large = image.width * image.height >= _MIN_PIXELS
        if is_large and not getattr(image, "is_animated", False) and is_library_code(kind.load):
            image.load = _CachedLoad(cache, image)
    return image


class _CachedLoad:
    """Stands in for an image's bound `load`. A reference cycle would keep the file open.

    So the image may be gone by the call, as in `Image.open(path).load()`. Its attributes are then
    given to a new one.
    """

    __name__ = "load"

    def __init__(self, cache: Cache, image: Any) -> None:
        self._cache = cache
        self._kind = type(image)
        self._fields = fields = vars(image)
        self._image = weakref.ref(image, lambda _: fields.pop("load", None))

    @property
    def __self__(self) -> Any:
        if (image := self._image()) is None:
            image = object.__new__(self._kind)
            image.__dict__ = self._fields
        return image

    def __call__(self) -> Any:
        return _load(self._cache, self.__self__)


def _load(cache: Cache, image: Any) -> Any:
    vars(image).pop("load", None)
    stream = image.fp
    # A recorded call is about to store what it makes of these pixels.
    if HIDDEN.get() or open_recorders() or not image.tile or stream is None or stream.closed:
        return image.load()
    key = repr(("pixels", stream.name)).encode()
    settings = sys.modules["PIL.ImageFile"].LOAD_TRUNCATED_IMAGES, image.decoderconfig
    version = file_version(stream.fileno()), repr((image.mode, image.size, image.tile, settings))
    if not version[0]:
        return image.load()
    if (entry := cache.store.get(key)) is not None:
        stored, seconds, changes = pickle.loads(entry.header)
        if stored != version:
            cache.store.discard(entry)
        else:
            decoded = sys.modules["PIL.Image"].new(image.mode, image.size, None)
            decoded.frombytes(entry.body)
            if cache.store.is_intact(entry):
                cache.count_hit(_WHAT, len(entry.body), seconds)
                return _finish(image, decoded, changes)
    return _load_and_store(cache, image, key, version)


def _load_and_store(cache: Cache, image: Any, key: bytes, version: Any) -> Any:
    before = vars(image).copy()
    info = image.info.copy()
    start = perf_counter()
    access = image.load()
    seconds = perf_counter() - start
    size = image.width * image.height * len(image.getbands())
    cache.count_miss(_WHAT, size)
    fields = vars(image).items()
    changes = {
        name: new for name, new in fields if name != "_im" and before.get(name, fields) is not new
    }
    # A PNG can have text after its pixels.
    is_plain = image.info == info and all(type(new) in _PLAIN for new in changes.values())
    if is_plain and cache.store.has_room(size):
        cache.store.put(key, pickle.dumps((version, seconds, changes)), image.tobytes())
    return access


def _finish(image: Any, decoded: Any, changes: dict[str, Any]) -> Any:
    """Leaves an opened image as its own `load` would have."""
    if image._exclusive_fp:
        image.fp.close()
    vars(image).update(changes)
    image.im = decoded.im
    return image.load()  # This gives the palette to the pixels.
