"""Fused versions of torchvision's transforms. Importing a module here registers its stages."""

from stoker.planning.vision.stages import affine, colour, erasing, policies, resizing, windows

__all__ = ["affine", "colour", "erasing", "policies", "resizing", "windows"]
