"""Reading and writing each rank's own file in a checkpoint's folder."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from accelerate import Accelerator

from stoker._types import PlainData
from stoker.diagnostics.data_warnings import warn
from stoker.diagnostics.errors import StateError
from stoker.integrations import resume_points


def write(
    folder: str | os.PathLike[str], accelerator: Accelerator, content: Mapping[str, object]
) -> None:
    """Writes this rank's file, which appears only once it is whole."""
    path = _path(folder, accelerator.process_index)
    path.parent.mkdir(parents=True, exist_ok=True)
    envelope = {"format_version": resume_points.VERSION, "ranks": accelerator.num_processes}
    torch.save({**content, **envelope}, unfinished := path.with_suffix(".part"))
    unfinished.replace(path)


def exist(folder: str | os.PathLike[str]) -> bool:
    """Returns whether any rank has written a file into the folder."""
    return _any_in(folder) is not None


def read(folder: str | os.PathLike[str], accelerator: Accelerator) -> PlainData:
    """Returns this rank's content, or warns and returns None if the adapter did not save any."""
    own = _path(folder, accelerator.process_index)
    path = own if own.exists() else _any_in(folder)
    if path is None:
        warn(
            "inexact-checkpoint",
            f"{folder} was saved without Stoker's adapter, or with the model alone, so the data "
            "goes on as it does with torch's loader, which is not exact.",
        )
        return None
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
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
