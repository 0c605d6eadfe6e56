"""The code of torchvision and Pillow that the image kernels bypass.

Each function returns that code, to be watched, or raises `NoPlan` if some of it has been replaced.
"""

import functools
from typing import Any

import torch
from PIL import Image, JpegImagePlugin, PngImagePlugin
from torchvision import io, tv_tensors

from stoker.planning.patches import LibraryCode, combined, is_original, library_code
from stoker.planning.refusals import NoPlan

_IMAGES = (Image.Image, torch.Tensor, tv_tensors.Image)
_PREFIXES = (
    b"\xff\xd8\xff\xe0\0\x10JFIF\0\1\1\0\0\1",
    b"\xff\xd8\xff\xe1\1\0Exif\0\0II*\0",
    b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
)
# The names of Pillow's decoders, by format.
_DECODERS = {"JPEG": "jpeg", "PNG": "zip"}

#: Pillow's plugins and decoders when they were last found to leave those formats alone.
_harmless: list[dict[str, Any]] = []


def of_transform(kind: type) -> LibraryCode:
    is_module = issubclass(kind, torch.nn.Module)
    names = ("__call__", "_call_impl", "forward") if is_module else ("__call__",)
    roots = tuple((kind, name) for name in names)
    return library_code(roots, (kind, *_IMAGES))


def of_image_reader(function: Any) -> LibraryCode:
    """`function` is torchvision's `read_image` or `decode_image`."""
    return library_code(((io.image, function.__name__),))


def of_conversions() -> LibraryCode:
    """Between arrays and Pillow's images. Plans use these themselves too."""
    roots = ((Image, "fromarray"), (Image, "frombytes"), (Image.Image, "__array_interface__"))
    reads = ((Image, "frombuffer"), (Image.Image, "getim"), (torch.Tensor, "__getitem__"))
    return library_code((*roots, *reads), (Image.Image,))


def of_decoding() -> LibraryCode:
    """`Image.open(path).convert` for JPEG and PNG files, with the plugins that could take them."""
    files = JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile
    roots = ((Image, "open"), (JpegImagePlugin, "jpeg_factory"), (Image.Image, "convert"))
    methods = tuple((file, name) for file in files for name in ("__init__", "convert"))
    code = library_code((*roots, *methods), files)
    if _harmless != [Image.OPEN, Image.DECODERS]:
        _check_plugins()
        _harmless[:] = Image.OPEN.copy(), Image.DECODERS.copy()
    return combined(code, _entries(*map(Image.OPEN.get, _DECODERS)))


@functools.lru_cache(maxsize=1)
def _entries(*plugins: Any) -> LibraryCode:
    """`plugins` are those that are registered. Pillow tries any that comes later after them."""
    opening = [(Image.OPEN, name) for name in _DECODERS]
    return LibraryCode([], [*opening, *((Image.DECODERS, name) for name in _DECODERS.values())])


def _check_plugins() -> None:
    """A plugin for another format is harmless, as Pillow itself opens every other file."""
    for name, decoder in _DECODERS.items():
        if decoder in Image.DECODERS:
            raise NoPlan(f"Pillow's {name} decoder has been replaced")
    for name, (factory, accept) in Image.OPEN.items():
        if is_original(factory) and is_original(accept):
            continue
        if name in _DECODERS or accept is None or any(map(accept, _PREFIXES)):
            raise NoPlan(f"a {name} plugin that is not Pillow's own may open JPEG or PNG files")
