"""`np.load` inside code that runs as written."""

import io
import os
import random
import threading

import numpy as np
import pytest

import stoker
from tests.helpers import assert_parity
from tests.planning.programs.notebook import define

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("error::stoker.DataWarning")]

DESCRIBE = """
def describe(self, array):
    form = type(array), array.dtype, array.shape, array.strides, array.flags, type(array.base)
    return repr([*form, array.tolist()])
"""


def saved(array, **options):
    np.lib.format.write_array(file := io.BytesIO(), array, **options)
    return file.getvalue()


ROWS = np.arange(24).reshape(2, 3, 4)
PLAIN = [
    *(saved(ROWS.astype(code)) for code in "?bBhHiIqQefdFD"),
    saved(np.arange(5.0)),
    saved(np.zeros((1, 1))),
    saved(ROWS) + b"more",
]
OTHERS = {
    "fortran": saved(ROWS.T),
    "big-endian": saved(ROWS.astype(">i4")),
    "scalar": saved(np.array(3)),
    "empty": saved(np.zeros((0, 3))),
    "text": saved(np.array(["a", "bc"])),
    "records": saved(np.zeros(2, [("a", "i4")])),
    "objects": saved(np.array([None])),
    "format 2": saved(ROWS, version=(2, 0)),
    "truncated": saved(ROWS)[:-1],
    "wrong length": saved(ROWS)[:8] + b"\x70" + saved(ROWS)[9:],
    "no header": b"1,2,3\n",
    "nothing": b"",
}


def written(folder, contents):
    paths = [folder / f"{number}.npy" for number in range(len(contents))]
    for path, raw in zip(paths, contents, strict=True):
        path.write_bytes(raw)
    return paths


def check(paths, call="np.load(self.paths[i])", workers=0, **options):
    dataset = define(f"return self.describe({call})", DESCRIBE, paths=paths)
    arguments = dict(dataset=dataset, sampler=range(len(paths)), num_workers=workers)
    return assert_parity(arguments.copy, [None], **options)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.fork)])
@pytest.mark.parametrize(
    "call", ["np.load(self.paths[i])", "np.load(str(self.paths[i]), allow_pickle=True)"]
)
def test_plain_files_are_compiled(tmp_path, call, workers):
    check(written(tmp_path, PLAIN), call, workers, level="partial", compiled=True)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_file_gives_numpys_array_or_error(tmp_path, name):
    check([*written(tmp_path, [OTHERS[name]]), tmp_path / "absent", tmp_path], level="partial")


@pytest.mark.parametrize("more", ["mmap_mode='r'", "'r'", "max_header_size=9", "unknown=1"])
def test_other_arguments_are_numpys(tmp_path, more):
    check(written(tmp_path, PLAIN[:1]), f"np.load(self.paths[i], {more})", level="partial")


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_a_header_with_a_wrong_byte_gives_numpys_array_or_error(tmp_path):
    choose = random.Random(0)
    contents = [bytearray(saved(ROWS)) for _ in range(300)]
    for raw in contents:
        raw[choose.randrange(128)] = choose.choice(b"0123 ,(\n\0bfiu|<>")
    check(written(tmp_path, contents), level="partial")


def test_a_replaced_load_is_called(tmp_path, monkeypatch):
    load = np.load
    monkeypatch.setattr(np, "load", lambda path: load(path) * 2)
    check(written(tmp_path, PLAIN[1:3]), level="none")


@pytest.mark.linux
def test_a_pipe_is_opened_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.npy")
    writer = threading.Thread(target=pipe.write_bytes, args=[PLAIN[0]])
    writer.start()
    loader = stoker.DataLoader(define("return np.load(self.path)", path=pipe), sampler=[0])
    with pytest.raises(io.UnsupportedOperation):
        list(loader)
    writer.join()
