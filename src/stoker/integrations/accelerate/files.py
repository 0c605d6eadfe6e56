"""Each rank's own file in a checkpoint's folder."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch

from stoker.diagnostics.errors import DataWarning, StateError
from stoker.integrations import resume_points


def write(folder: str | os.PathLike[str], accelerator: Any, content: dict[str, Any]) -> None:
    path = _path(folder, accelerator.process_index)
    path.parent.mkdir(parents=True, exist_ok=True)
    envelope = {"format_version": resume_points.VERSION, "ranks": accelerator.num_processes}
    torch.save(content | envelope, unfinished := path.with_suffix(".part"))
    unfinished.replace(path)


def exist(folder: str | os.PathLike[str]) -> bool:
    return _any_in(folder) is not None


def read(folder: str | os.PathLike[str], accelerator: Any) -> dict[str, Any] | None:
    """None, with a warning, for a checkpoint that was saved without the adapter."""
    own = _path(folder, accelerator.process_index)
    path = own if own.exists() else _any_in(folder)
    if path is None:
        warnings.warn(
            f"{folder} was saved without Stoker's adapter, or with the model alone, so the data "
            "goes on as it does with torch's loader, which is not exact.",
            DataWarning,
            stacklevel=2,
        )
        return None
    try:
        content: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise StateError(f"{path} cannot be read: {error}") from error
    resume_points.check(content)
    if content["ranks"] != accelerator.num_processes:
        raise StateError(
            f"{folder} was saved on {content['ranks']} ranks, and this run has "
            f"{accelerator.num_processes}. To go on inexactly, delete its stoker_*.pt files."
        )
    if path != own:
        raise StateError(f"{own} is missing: this rank had not finished saving.")
    return content


def _any_in(folder: str | os.PathLike[str]) -> Path | None:
    return next(Path(folder).glob(_path(".", "*").name), None)


def _path(folder: str | os.PathLike[str], rank: object) -> Path:
    return Path(folder, f"stoker_{rank}.pt")
