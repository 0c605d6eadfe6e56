"""`OpenRule`, which opens image files for the user's code, and decodes only what is used."""

import contextlib
import functools
import io
import os
import pathlib
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import IO, Any

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from stoker.planning.attributes import module_of
from stoker.planning.caching import recording
from stoker.planning.caching.cache import Cache
from stoker.planning.calls.dispatch import DECLINED, unmemoized
from stoker.planning.patches import combined, library_code
from stoker.planning.vision import deferred, jpeg, jpeg_crops, pillow_memory, png
from stoker.planning.vision.decoding import ACTED_ON, File, current_decoder, images_of, of_jpeg
from stoker.planning.vision.image_cache import CachedFile, ImageCache
from stoker.planning.vision.images import Box, Decode, Images, Region
from stoker.planning.vision.libraries import of_decoding
from stoker.planning.vision.operations import colour
from stoker.transport.segments import Bytes

_PATHS = (str, pathlib.PosixPath, pathlib.WindowsPath)
_STREAMS = (io.BufferedReader, io.BytesIO)
_LOADED_MODES = {JpegImageFile: ("RGB",), PngImageFile: ("RGB", "L")}
# After a file has been used twice, as for two views, this many more are decoded whole at once.
_WHOLE_AFTER_REUSE = 8


class OpenRule:
    """Stands in for an `Image.open` that `single_use` has found, and for an opened file's `load`.

    Raises `NoPlan` if Pillow's code for opening, converting or copying is replaced.
    """

    def __init__(self, cache: Cache | None) -> None:
        roots = [(kind, name) for kind in _LOADED_MODES for name in ("copy", "load")]
        self._code = combined(library_code((*roots, (Image, "new"))), of_decoding())
        self.original = Image.open
        self._decoder = current_decoder()
        self._cache = None
        #: For `load`, which needs to know that a stored PNG has no text after its pixels.
        self._plain_pngs = None
        if cache is not None:
            what = "the pixels of opened images"
            self._cache = ImageCache(cache, what, -1, options="", keeps_info=True, indexes=True)
            self._plain_pngs = ImageCache(
                cache, what, -2, options="", keeps_info=False, indexes=False
            )
        #: How many more files are expected to be used more than once.
        self.reuses = 0

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or keywords or not self._code.is_unchanged():
            return DECLINED
        (source,) = arguments
        reopen = functools.partial(unmemoized(self.original), source)
        cached, file = self._find(source, self._cache)
        if isinstance(file, Images):
            return _Opened(lambda: file, reopen)
        if file is not None and (info := self._decoder.info_of(file)) is not None:
            return _Opened(functools.partial(self._decode, file, info, cached), reopen)
        image: Any = reopen()
        if cached is not None and _is_plain(image):
            return _Opened(functools.partial(_decode_with_pillow, image, cached), lambda: image)
        if type(image) in (JpegImageFile, PngImageFile):
            proxy: Any = weakref.proxy(image)  # A cycle would keep its file open.
            image.copy = functools.partial(pillow_memory.moved, proxy)
        return image

    def load(self, image: Any) -> bool:
        """Leaves an opened file as its `load` would. A JPEG's pixels are yet to be decoded then."""
        modes = _LOADED_MODES.get(type(image))
        if modes is None or image.mode not in modes or not image.tile:
            return False
        if image.decoderconfig or type(image.fp) not in _STREAMS:
            return False
        if not (_loads_as_expected(image.format) and self._code.is_unchanged()):
            return False
        found: Images | File | None
        if type(image) is JpegImageFile:
            cached, found = self._find(image.fp, self._cache)
            if isinstance(found, jpeg.File) and jpeg.cannot_fail(found):
                # The user's code may have edited the image's own `info`.
                info = None if cached is None else self._decoder.info_of(found)
                found = self._undecoded(found, info or {}, None if info is None else cached)
        elif ACTED_ON.isdisjoint(image.info):
            cached, found = self._find(image.fp, self._plain_pngs)
            if isinstance(found, png.File):
                found = self._decode(found, {}, cached)
        else:
            return False
        if not isinstance(found, Images) or (found.width, found.height) != image.size:
            return False
        found.channels = len(image.mode)
        _mark_as_loaded(image)
        deferred.defer(image, found)
        return True

    def _find(
        self, source: Any, cache: ImageCache | None
    ) -> tuple[CachedFile | None, Images | File | None]:
        """Returns a source's place in the cache, and its stored image or else its bytes.

        The second is None where Pillow must open the source, also to say what is wrong with it.
        """
        if type(source) not in _STREAMS and type(source) not in _PATHS:
            return None, None
        with contextlib.suppress(OSError, ValueError):
            cached = None if cache is None else cache.find(source)
            if cached and (images := cached.copied_images()):
                if type(source) in _STREAMS:
                    source.seek(0, io.SEEK_END)
                return cached, images
            if type(source) in _STREAMS:
                return cached, self._read(source, cached)
            if cached or os.path.isfile(source):  # Opening a pipe has an effect.
                with open(source, "rb", buffering=0) as stream:
                    return cached, self._read(stream, cached)
        return None, None

    def _read(self, stream: IO[bytes], cached: CachedFile | None) -> File | None:
        file = self._decoder.read(stream)
        if cached is not None:
            cached.check_version(stream)
        return file

    def _decode(self, file: File, info: dict[Any, Any], cached: CachedFile | None) -> Images | None:
        if isinstance(file, jpeg.File) and jpeg.cannot_fail(file):
            return self._undecoded(file, info, cached)
        start = perf_counter()
        if (images := images_of(file)) is not None:
            images.info = info
            _offer(cached, images, start)
        return images

    def _undecoded(
        self, file: jpeg.File, info: dict[Any, Any], cached: CachedFile | None
    ) -> Images:
        splice = jpeg_crops.decode if cached is None else cached.decode_crop
        splices = jpeg_crops.can_splice(file) and jpeg_crops.agrees_with_pillow()
        decode = functools.partial(self._decoder.decode_box, file, splice if splices else None)
        images = of_jpeg(file, _SharedJpeg(self, file, decode, info.copy(), cached))
        images.info = info
        images.can_wait = True
        if cached is not None and recording.is_dry_run():
            images.view().packed()  # It may stop before anything reads the pixels.
        return images


class _SharedJpeg:
    """Decodes a JPEG for all the images that are made from it: a box for one, or once for many."""

    def __init__(
        self,
        rule: OpenRule,
        file: jpeg.File,
        decode: Decode,
        info: dict[Any, Any],
        cached: CachedFile | None,
    ) -> None:
        self._rule = rule
        self._file = file
        self._decode = decode
        self._info = info
        self._cached = cached
        self._is_used = False
        self._whole: Bytes | None = None

    def __call__(self, box: Box, out: Bytes | None) -> Region:
        file = self._file
        is_first = not self._is_used
        self._is_used = True
        self._rule.reuses = max(self._rule.reuses - 1, 0) if is_first else _WHOLE_AFTER_REUSE
        if self._whole is None:
            cached = self._cached if is_first else None
            stores = cached is not None and cached.wants_pixels(file.height * file.width * 3)
            if not (stores or self._rule.reuses):
                return self._decode(box, out)
            start = perf_counter()
            self._whole = self._decode(Box(0, 0, file.height, file.width), None).pixels
            if cached is not None and stores:
                images = of_jpeg(file, self._whole)
                images.channels = file.channels
                images.info = self._info
                cached.store(images, start)
        return Region(self._whole, 4 * (box.top * file.width + box.left), 4 * file.width)


class _Opened:
    """Has the little of an opened image that its one use needs."""

    def __init__(self, decode: Callable[[], Images | None], reopen: Callable[[], Any]) -> None:
        self._decode = decode
        self._reopen = reopen

    def __enter__(self) -> "_Opened":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def convert(self, *arguments: Any, **keywords: Any) -> Any:
        is_plain = [*map(type, arguments)] == [str] and arguments[0] in ("RGB", "L")
        if is_plain and not keywords and (images := self._decode()) is not None:
            if arguments[0] == "L":
                colour.to_grey(images)
            images.channels = len(arguments[0])
            return images.to_deferred()
        with self._reopen() as opened:
            return opened.convert(*arguments, **keywords)


def _is_plain(image: Any) -> bool:
    """Returns whether converting an opened image depends only on its L or RGB pixels."""
    is_pillows = module_of(image).startswith("PIL.") and "convert" not in vars(type(image))
    return is_pillows and image.mode in ("RGB", "L") and "transparency" not in image.info


def _decode_with_pillow(image: Any, cached: CachedFile) -> Images | None:
    start = perf_counter()
    vars(image).pop("load", None)  # Or `caching.pixels` would store them too.
    image.load()
    if not _is_plain(image):
        return None
    with image:
        images = Images.of_pillow(pillow_memory.moved(image))
    images.can_wait = True
    _offer(cached, images, start)
    return images


def _offer(cached: CachedFile | None, images: Images, start: float) -> None:
    if cached is not None and cached.wants_pixels(images.height * images.width * images.channels):
        cached.store(images, start)


def _mark_as_loaded(image: Any) -> None:
    """Does to an opened file's attributes what its `load` does."""
    vars(image).pop("load", None)
    image.map = None
    image.tile = []
    image.readonly = 0
    if image.format == "PNG":
        image._PngImageFile__idat = 0
        image._text = image.png.im_text
        image.png.close()
        image.png = None
    if image._exclusive_fp:
        image.fp.close()
    image.fp = None


@functools.cache
def _loads_as_expected(format: str) -> bool:
    """Compares `_mark_as_loaded` with the installed Pillow."""
    Image.new("RGB", (2, 2)).save(stream := io.BytesIO(), format)
    ours, theirs = (Image.open(stream) for _ in range(2))
    _mark_as_loaded(ours)
    theirs.load()
    return deferred.is_supported() and vars(ours) == vars(theirs) | {"_im": None}
