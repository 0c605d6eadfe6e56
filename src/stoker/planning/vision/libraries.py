"""The code of torchvision and Pillow that image plans bypass.

Each function returns that code, to be watched, or raises `NoPlan` if some of it has been replaced.
"""

import functools
from typing import Any

import torch
from PIL import Image, JpegImagePlugin
from torchvision import tv_tensors
from torchvision.datasets import folder

from stoker.planning.patches import LibraryCode, combined, is_original, library_code
from stoker.planning.source import NoPlan

_IMAGES = (Image.Image, torch.Tensor, tv_tensors.Image)
_JPEG_PREFIXES = (b"\xff\xd8\xff\xe0\0\x10JFIF\0\1\1\0\0\1", b"\xff\xd8\xff\xe1\1\0Exif\0\0II*\0")

#: Pillow's plugins and decoders when they were last found to leave JPEG files alone.
_harmless: list[dict[str, Any]] = []


def of_transform(kind: type) -> LibraryCode:
    is_module = issubclass(kind, torch.nn.Module)
    names = ("__call__", "_call_impl", "forward") if is_module else ("__call__",)
    roots = tuple((kind, name) for name in names)
    return library_code(roots, (kind, *_IMAGES))


def of_dataset(kind: type) -> LibraryCode:
    return library_code(((kind, "__getitem__"), (kind, "__getitems__")))


def of_loader(loader: Any) -> LibraryCode:
    """`loader` is one of torchvision's functions."""
    return library_code(((folder, loader.__name__),))


def of_conversions() -> LibraryCode:
    """Between arrays and Pillow's images. Plans use these themselves too."""
    roots = ((Image, "fromarray"), (Image, "frombytes"), (Image.Image, "__array_interface__"))
    reads = ((Image, "frombuffer"), (Image.Image, "getim"), (torch.Tensor, "__getitem__"))
    return library_code((*roots, *reads), (Image.Image,))


def of_decoding() -> LibraryCode:
    """`Image.open(path).convert("RGB")` for a JPEG file, with the plugins that could take it."""
    file = JpegImagePlugin.JpegImageFile
    roots = ((Image, "open"), (JpegImagePlugin, "jpeg_factory"), (file, "__init__"))
    code = library_code((*roots, (file, "convert"), (Image.Image, "convert")), (file,))
    if _harmless != [Image.OPEN, Image.DECODERS]:
        _check_plugins()
        _harmless[:] = Image.OPEN.copy(), Image.DECODERS.copy()
    return combined(code, _jpeg_entries(Image.OPEN.get("JPEG")))


@functools.lru_cache(maxsize=1)
def _jpeg_entries(plugin: Any) -> LibraryCode:
    """`plugin` is the one that is registered. Pillow tries any that comes later after that one."""
    return LibraryCode([], [(Image.OPEN, "JPEG"), (Image.DECODERS, "jpeg")])


def _check_plugins() -> None:
    """A plugin for another format is harmless, as Pillow itself opens every other file."""
    if "jpeg" in Image.DECODERS:
        raise NoPlan("Pillow's JPEG decoder has been replaced")
    for name, (factory, accept) in Image.OPEN.items():
        if is_original(factory) and is_original(accept):
            continue
        if name == "JPEG" or accept is None or any(map(accept, _JPEG_PREFIXES)):
            raise NoPlan(f"a {name} plugin that is not Pillow's own may open JPEG files")
