"""Finding the files that a glob, a brace range or a list names."""

import glob
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from stoker.files import storage
from stoker.files.storage import File, ReadError

Pattern = str | os.PathLike[str]

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_THREADS = 16


def find_files(patterns: Pattern | Iterable[Pattern], options: dict[str, Any]) -> list[File]:
    """Returns the files in the order of the patterns, with each glob's matches sorted by name."""
    listed = [patterns] if isinstance(patterns, str | os.PathLike) else list(patterns)
    if not listed:
        raise ValueError("files is an empty list. Give at least one path, URL or pattern.")
    urls = [url for pattern in listed for url in expand_braces(os.fspath(pattern))]
    pairs = [(url, path) for url in urls for path in _matches(url, options)]
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(lambda pair: _file(pair[0], pair[1], options), pairs))


def expand_braces(pattern: str) -> list[str]:
    """Expands `{000..127}` and `{train,test}` as a shell does."""
    if (match := _BRACES.search(pattern)) is None:
        return [pattern]
    first, last, words = match.groups()
    if words is None:
        is_padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
        width = max(len(first), len(last)) if is_padded else 0
        step = 1 if int(first) <= int(last) else -1
        choices = [f"{number:0{width}}" for number in range(int(first), int(last) + step, step)]
    else:
        choices = words.split(",")
    tails = expand_braces(pattern[match.end() :])
    return [pattern[: match.start()] + choice + tail for choice in choices for tail in tails]


def _matches(url: str, options: dict[str, Any]) -> list[str]:
    system, path = storage.file_system(url, options)
    is_local = isinstance(system, LocalFileSystem)
    if is_local and os.path.isdir(path):
        raise IsADirectoryError(
            f"{url} is a folder. Name its files, as in {os.path.join(url, '*.parquet')!r}."
        )
    is_http = url.startswith(("http://", "https://"))
    if not glob.has_magic(path.partition("?")[0] if is_http else path):
        return [path]
    if is_local:
        matches = _local_matches(path)
    else:
        found = storage.retried(lambda: system.glob(path, detail=True))
        matches = [name for name, info in found.items() if info["type"] != "directory"]
    if not matches:
        cure = f"Check the pattern. The working directory is {os.getcwd()}."
        if not is_local:
            cure = "Check the pattern and storage_options. If the server lists no files, name them "
            cure += "with a range such as {000..127}."
        raise FileNotFoundError(f"no file matches {url!r}. {cure}")
    return sorted(matches)


def _local_matches(path: str) -> list[str]:
    """Returns the files that an absolute glob matches, with broken links, which are lost shards."""
    if os.path.isfile(path):
        return [path]
    if path.startswith(here := os.path.join(os.getcwd(), "")):
        path = glob.escape(here) + path.removeprefix(here)
    # Unlike fsspec's, this leaves out hidden files, such as the `._` files of macOS.
    return [match for match in glob.glob(path, recursive=True) if not os.path.isdir(match)]


def _file(url: str, path: str, options: dict[str, Any]) -> File:
    is_local = isinstance(storage.file_system(url, options)[0], LocalFileSystem)
    try:
        return storage.local_file(path) if is_local else storage.remote_file(url, path, options)
    except FileNotFoundError as error:
        if is_local and os.path.islink(path):
            raise FileNotFoundError(
                f"{path} is a link to {os.readlink(path)}, which does not exist. Restore that "
                "file, or remove the link."
            ) from None
        if error.__cause__ is None or getattr(error.__cause__, "status", None) == 404:
            raise FileNotFoundError(
                f"no file matches {url!r}: {path} does not exist. Check the name, and the ends of "
                "a brace range."
            ) from None
        raise ReadError(
            f"cannot read {url}: {storage.reason_of(error)}. Check the address and storage_options."
        ) from error
