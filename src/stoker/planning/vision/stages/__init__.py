"""Fused versions of torchvision's transforms. Importing a module here registers its stages."""

from stoker.planning.vision.stages import affine, blur, colour, erasing, policies, resizing, windows

__all__ = ["affine", "blur", "colour", "erasing", "policies", "resizing", "windows"]
