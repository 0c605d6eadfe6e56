"""Finding the loader that a target such as `train.py:make_loader` names."""

import difflib
import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable
from pathlib import Path

from torch.utils import data

from stoker._types import AnyLoader, UserObject


class TargetError(Exception):
    """A target cannot be found, or gives no usable loader. The message is one line."""


def is_script(target: str) -> bool:
    """Returns whether the target is a whole script, and not `FILE.py:NAME` or `MODULE:NAME`."""
    return ":" not in target or target.endswith(".py") or os.path.isfile(target)


def find_loader(target: str, batch_size: int) -> AnyLoader:
    """Returns the target's loader. A dataset is given one with `batch_size`."""
    location, colon, name = target.rpartition(":")
    if not (location and colon and name):
        raise TargetError(f"{target!r} should be FILE.py:NAME, such as train.py:make_loader")
    module = _import(location)
    if not hasattr(module, name):
        similar = difflib.get_close_matches(name, vars(module), 1)
        raise TargetError(
            f"{location} has no {name!r}" + "".join(f"; it has {s!r}" for s in similar)
        )
    found = getattr(module, name)
    if callable(found) and (isinstance(found, type) or not _is_dataset(found)):
        found = _call(found, target)
    if isinstance(found, data.DataLoader):
        return found
    if not _is_dataset(found):
        raise TargetError(
            f"{target} is not a loader or a dataset: its type is {type(found).__name__}"
        )
    is_stream = isinstance(found, data.IterableDataset)
    if not is_stream and len(found) == 0:
        raise TargetError(f"{target} gives an empty dataset")
    return data.DataLoader(found, batch_size, shuffle=not is_stream)


def one_line(error: BaseException) -> str:
    """Returns an error's type, text and notes on one line, with the user's line that raised it."""
    notes = [note for note in getattr(error, "__notes__", ()) if "\n" not in note]
    text = " ".join(f"{type(error).__name__}: {error} {' '.join(notes)}".split())
    theirs = users_frames(traceback.extract_tb(error.__traceback__))
    return text + (f" ({Path(theirs[-1].filename).name}:{theirs[-1].lineno})" if theirs else "")


def users_frames(frames: traceback.StackSummary) -> list[traceback.FrameSummary]:
    """Returns the frames that are not Stoker's, Python's own or an installed package's."""
    others = (str(Path(__file__).parents[1]) + os.sep, sysconfig.get_path("stdlib"), "<")
    return [
        frame
        for frame in frames
        if not frame.filename.startswith(others) and "-packages" not in frame.filename
    ]


def _is_dataset(obj: UserObject) -> bool:
    is_indexed = hasattr(type(obj), "__getitem__") and hasattr(type(obj), "__len__")
    is_text = isinstance(obj, str | bytes | dict)
    is_several = isinstance(obj, tuple | list) and any(
        isinstance(part, data.DataLoader | data.Dataset) for part in obj[:1]
    )
    return isinstance(obj, data.IterableDataset) or (is_indexed and not is_text and not is_several)


def _call(function: Callable[[], UserObject], target: str) -> UserObject:
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise TargetError(f"{target} is called with no arguments, and is {error}") from None
    except ValueError:
        pass  # A built-in, which has no signature.
    try:
        return function()
    except (Exception, SystemExit) as error:
        raise TargetError(f"{target} raised {one_line(error)}") from error


def _import(location: str) -> types.ModuleType:
    path = Path(location)
    is_file = location.endswith(".py") or path.name != location
    if is_file and not path.is_file():
        raise TargetError(f"there is no file {location}")
    sys.path.insert(0, str(path.parent.resolve()) if is_file else "")
    # A script may parse its arguments as it is imported.
    arguments = sys.argv
    sys.argv = [location]
    try:
        return _import_file(path) if is_file else importlib.import_module(location)
    except (Exception, SystemExit) as error:
        raise TargetError(f"importing {location} raised {one_line(error)}") from error
    finally:
        sys.argv = arguments


def _import_file(path: Path) -> types.ModuleType:
    name = f"_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module
