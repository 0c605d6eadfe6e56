"""`ShardedDataset`'s rows in each format, its index, and its answers to bad input."""

import copy
import gc
import gzip
import os
import pickle
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from filelock import FileLock

import stoker
from stoker import ShardedDataset
from stoker.files import block_cache, index, records
from stoker.files.patterns import expand_braces
from tests.files.corpora import TABLES, corpus, count_reads, documents, rows_of, write, write_tar
from tests.helpers import assert_same, run_script


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(records, "_JSON_BLOCK_BYTES", 1000)
    monkeypatch.setattr(records, "_TAR_BLOCK_BYTES", 4000)


def photos(count=12):
    rows = [{"jpg": bytes([n]) * (100 * n), "cls": b"%d" % n} for n in range(count)]
    return rows, [(f"a.b/{n}.{e}", data) for n, row in enumerate(rows) for e, data in row.items()]


@pytest.mark.parametrize("extension", TABLES)
def test_rows_come_in_file_order(tmp_path, extension):
    pattern, rows = corpus(tmp_path, extension)
    names = sorted(os.listdir(tmp_path))
    dataset = ShardedDataset(pattern)
    assert_same(list(dataset), rows)
    assert (dataset[-1], dataset[np.int32(30)]) == (rows[-1], rows[30])
    chosen = ShardedDataset(pattern, columns=["input_ids", "id"], transform=lambda row: [*row])
    assert chosen[3] == ["input_ids", "id"]
    assert sorted(os.listdir(tmp_path)) == names


@pytest.mark.parametrize("extension", ["parquet", "arrow", "feather"])
def test_values_are_those_that_pyarrow_gives(tmp_path, extension):
    table = pa.table(
        {
            "float": pa.array([0.1, 2, 3, 4], pa.float32()),
            "large": pa.array([2**64 - 1, 0, 1, 2], pa.uint64()),
            "absent": [1, None, 3, 4],
            "lists": [[1], [], [2, 3], [4]],
            "null lists": [[1], None, [], [2]],
            "nulls in lists": [[1], [2], [None, 3], []],
            "pairs": pa.array([[1, 2]] * 4, pa.list_(pa.int8(), 2)),
            "a.b": [{"bytes": b"x", "path": None}] * 4,
            "label": pa.array(["a", "b", "a", "c"]).dictionary_encode(),
            "flag": [True, False, True, True],
        }
    )
    path = write(tmp_path / f"0.{extension}", table, block=2)
    assert_same(rows_of(ShardedDataset(path)), table.to_pylist())


def test_a_tar_row_maps_each_extension_to_its_bytes(tmp_path):
    rows, members = photos()
    extras = [("README", b"x"), ("a.b/._0.jpg", b"x")]
    path = write_tar(tmp_path / "0.tar", [*extras, *members, ("x" * 200 + ".seg.PNG", b"1")])
    assert_same(rows_of(ShardedDataset(path)), [*rows, {"seg.png": b"1"}])
    assert ShardedDataset(path, columns=["__key__", "cls"])[3] == {"__key__": "a.b/3", "cls": b"3"}


def test_lists_ranges_and_urls_name_files(tmp_path):
    _, rows = corpus(tmp_path, "parquet")
    assert rows_of(ShardedDataset(f"file://{tmp_path}/{{001..002}}.parquet")) == rows[25:]
    extra = write(tmp_path / "odd [1].jsonl", rows[:2])
    listed = ShardedDataset([tmp_path / "002.parquet", extra, f"{tmp_path}/00[0].parquet"])
    assert rows_of(listed) == rows[50:] + rows[:2] + rows[:25]
    assert expand_braces("{a,b}{9..10}") == ["a9", "a10", "b9", "b10"]


@pytest.mark.parametrize("extension", [*TABLES, "tar"])
def test_files_in_another_file_system(tmp_path, extension):
    if extension == "tar":
        rows, members = photos()
        write_tar(tmp_path / "0.tar", members)
    else:
        _, rows = corpus(tmp_path, extension)
    fsspec.filesystem("memory").put(f"{tmp_path}/", str(tmp_path), recursive=True)
    assert rows_of(ShardedDataset(f"memory://{tmp_path}/*.{extension}")) == rows


@pytest.mark.parametrize("extension", TABLES)
def test_a_file_is_indexed_once_until_it_changes(tmp_path, monkeypatch, extension):
    pattern, rows = corpus(tmp_path, extension)
    read = count_reads(monkeypatch)
    with ThreadPoolExecutor(3) as ranks:
        before, *_ = ranks.map(ShardedDataset, [pattern] * 3)
    by_three = read.value
    ShardedDataset(pattern)
    assert read.value == by_three
    shutil.rmtree(index.cache_folder())
    ShardedDataset(pattern)
    assert read.value == 2 * by_three > 0

    write(tmp_path / f"000.{extension}", rows[:5])
    assert rows_of(ShardedDataset(pattern)) == rows[:5] + rows[25:]
    with pytest.raises(OSError, match=f"000.{extension}: it has changed since"):
        before[0]


def test_a_lost_or_damaged_index_is_made_again(tmp_path):
    pattern, rows = corpus(tmp_path, "jsonl")
    dataset = ShardedDataset(pattern)
    shutil.rmtree(index.cache_folder())
    assert rows_of(dataset) == rows
    for path in index.cache_folder().iterdir():
        path.write_bytes(path.read_bytes()[:-20])
    assert rows_of(ShardedDataset(pattern)) == rows


def test_a_copy_outlives_its_original_and_leaves_nothing(tmp_path, monkeypatch):
    pattern, rows = corpus(tmp_path / "data", "parquet")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    dataset = ShardedDataset(pattern)
    dataset[0]
    copies = [pickle.loads(pickle.dumps(dataset)), copy.deepcopy(dataset)]
    del dataset
    gc.collect()
    assert [*map(rows_of, copies)] == [rows, rows]
    assert len(os.listdir(tmp_path)) == 3
    del copies
    gc.collect()
    assert os.listdir(tmp_path) == ["data"]


def test_a_full_temporary_folder_changes_no_row(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(28, "No space left on device")

    pattern, rows = corpus(tmp_path, "parquet")
    monkeypatch.setattr(block_cache, "_write", fail)
    dataset = ShardedDataset(pattern)
    order = list(stoker.ShardSampler(dataset))
    assert [dataset[index] for index in order] == [rows[index] for index in order]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: b"\xef\xbb\xbf\n" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\n" + text.replace(b"\n", b"\n \t\r\n\n"),
        lambda text: text.rstrip(),
    ],
)
def test_untidy_json_lines_read_as_clean_ones(tmp_path, change):
    path = write(tmp_path / "0.jsonl", rows := documents(30))
    path.write_bytes(change(path.read_bytes()))
    assert_same(rows_of(ShardedDataset(path)), rows)


@pytest.mark.parametrize("extension", TABLES)
@pytest.mark.parametrize("columns", [None, ["id", "input_ids"]])
def test_empty_and_reordered_shards_read_as_clean_ones(tmp_path, extension, columns):
    pattern, rows = corpus(tmp_path, extension)
    write(tmp_path / f"001.{extension}", [dict(reversed(row.items())) for row in rows[25:50]])
    write(tmp_path / f"0.{extension}", [])
    (tmp_path / f"001a.{extension}").touch()
    write_tar(tmp_path / "empty.tar", [])
    dataset = ShardedDataset([pattern, tmp_path / "empty.tar"], columns=columns)
    assert_same(rows_of(dataset), rows)


def damaged(folder, kind):
    """Returns a file, the sound rows' ids, the first damaged row, and what its error says."""
    rows = documents(30)
    if kind.startswith("tar"):
        path = write_tar(folder / "0.tar", [(f"{n}.id", b"%d" % n) for n in range(30)])
    else:
        path = write(folder / f"0.{kind.split()[0]}", rows)
    data = path.read_bytes()
    if kind.startswith("jsonl"):
        lines = data.splitlines(keepends=True)
        lines[7] = {"cut": lines[7][:9], "bytes": b'{"id": "\xff"}', "list": b"[1]", "key": b"{}"}[
            kind.split()[1]
        ] + b"\n"
        path.write_bytes(b"\n" + b"".join(lines))
        return path, [*range(7), *range(8, 30)], 7, "line 9"
    if kind == "parquet page":
        page = pa.parquet.read_metadata(path).row_group(1).column(0).data_page_offset
        path.write_bytes(data[: page - 4] + b"\xff" * 8 + data[page + 4 :])
        return path, [*range(10), *range(20, 30)], 10, ""
    if kind == "tar header":
        path.write_bytes(data[: 5 * 1024] + b"x" * 200 + data[5 * 1024 + 200 :])
        return path, [*range(5)], 5, "damaged header"
    path.write_bytes(data[: 5 * 1024 + 512] if kind == "tar cut" else data[:-100])
    sound = {"tar cut": 5, "arrow cut": 20}.get(kind, 0)
    return path, [*range(sound)], sound, "damaged from that row on"


@pytest.mark.parametrize(
    "kind",
    [
        *("jsonl cut", "jsonl bytes", "jsonl list", "jsonl key", "parquet page", "parquet cut"),
        *("arrow cut", "feather cut", "tar header", "tar cut"),
    ],
)
def test_damage_names_the_file_and_the_row_and_can_be_skipped(tmp_path, kind):
    path, sound, row, words = damaged(tmp_path, kind)
    clean = write(tmp_path / "clean.parquet", [{"id": -1}] * 3)
    dataset = ShardedDataset([clean, path], columns=["id"], transform=lambda row: int(row["id"]))
    with pytest.raises(ValueError, match=f"row {row} of {path}: .*{words}.*skip_errors"):
        list(stoker.DataLoader(dataset, 8))
    loader = stoker.DataLoader(dataset, 16, skip_errors=10)
    assert [number for batch in loader for number in batch.tolist()] == [-1] * 3 + sound
    assert str(path) in loader.stats().skip_reasons[0]


def test_what_cannot_be_opened_says_why_and_what_to_do(tmp_path, monkeypatch):
    pattern, _ = corpus(tmp_path, "parquet")
    lines = write(tmp_path / "0.jsonl", documents(3))
    (tmp_path / "0.jsonl.gz").write_bytes(gzip.compress(lines.read_bytes()))
    shutil.copy(tmp_path / "0.jsonl.gz", tmp_path / "0.tar")
    (tmp_path / "wide.jsonl").write_text(lines.read_text(), "utf-16")
    (tmp_path / "0.csv").touch()
    (tmp_path / "0.json").write_text('[\n{"id": 0}\n]')
    other = write(tmp_path / "other.arrow", [{"text": "a"}])
    for files, columns, kind, words in [
        (f"{tmp_path}/*.pq", None, FileNotFoundError, "no file matches .*Check the pattern"),
        ("memory://none/*.pq", None, FileNotFoundError, "no file matches .*storage_options"),
        (f"{tmp_path}/{{000..003}}.parquet", None, FileNotFoundError, "003.parquet does not exist"),
        (tmp_path, None, IsADirectoryError, r"is a folder.*\*.parquet"),
        ([], None, ValueError, "empty list"),
        (pattern, ["text"], ValueError, "000.parquet has no column 'text'. It has 'id', 'input_"),
        (lines, ["text"], ValueError, "0.jsonl has no column 'text'. It has 'id', 'input_ids'"),
        ([pattern, other], ["id"], ValueError, "other.arrow has no column 'id'"),
        (pattern, "id", ValueError, "a list of names"),
        (f"{tmp_path}/*.gz", None, ValueError, "cannot be read at an offset. Decompress"),
        (f"{tmp_path}/0.tar", None, ValueError, "cannot be read at an offset. Decompress"),
        (f"{tmp_path}/wide.jsonl", None, ValueError, "UTF-16"),
        (f"{tmp_path}/0.json", None, ValueError, "one JSON array.*Convert it"),
        (f"{tmp_path}/0.csv", None, ValueError, "format of .*0.csv"),
    ]:
        with pytest.raises(kind, match=words):
            ShardedDataset(files, columns=columns)
    monkeypatch.setenv("XDG_CACHE_HOME", str(lines))
    with pytest.raises(OSError, match=r"cannot write an index .*XDG_CACHE_HOME"):
        ShardedDataset(pattern)


def test_importing_stoker_loads_no_package_of_the_extra(tmp_path):
    source = """
        import sys, torch
        before = set(sys.modules)
        import stoker
        list(stoker.ShardSampler(range(5)))
        print({"pyarrow", "fsspec", "filelock", "aiohttp"} & (set(sys.modules) - before))
        sys.modules["pyarrow"] = None
        try:
            stoker.ShardedDataset("*.parquet")
        except ImportError as error:
            print(error)
    """
    expected = "set()\nShardedDataset needs pyarrow. Run: pip install 'stoker[files]'\n"
    assert run_script(tmp_path, source) == expected


def test_the_blocks_that_saved_orders_rest_on(monkeypatch):
    monkeypatch.undo()
    assert (records._JSON_BLOCK_BYTES, records._TAR_BLOCK_BYTES) == (1 << 20, 4 << 20)


def test_a_file_replaced_with_the_same_size_and_time_is_indexed_again(tmp_path):
    path = tmp_path / "0.tar"
    changed = None
    for rows in ([b"1"], [b"22", b"333"]):
        write_tar(path, [(f"{n}.x", data) for n, data in enumerate(rows)])
        os.utime(path, (0, 0))
        while path.stat().st_ctime_ns == changed:
            os.utime(path, (0, 0))
        changed = path.stat().st_ctime_ns
        dataset = ShardedDataset(path)
        assert rows_of(dataset) == [{"x": data} for data in rows]
    path.chmod(0o400)
    assert dataset[1] == {"x": b"333"}


def test_a_tar_file_does_not_end_silently_at_zeros(tmp_path):
    rows, members = photos(3)
    path = write_tar(tmp_path / "0.tar", [("__meta__/0.json", b"{}"), *members])
    path.write_bytes(path.read_bytes() * 2)
    dataset = ShardedDataset(path)
    assert [dataset[number] for number in range(3)] == rows
    with pytest.raises(ValueError, match=r"row 3 of .*goes on after the zeros"):
        dataset[3]


def test_a_tar_file_with_no_members_has_no_rows(tmp_path):
    assert len(ShardedDataset(write_tar(tmp_path / "0.tar", []))) == 0


def test_a_glob_neither_loses_a_shard_nor_takes_metadata_for_one(tmp_path, monkeypatch):
    _, rows = corpus(folder := tmp_path / "run[1]", "arrow")
    monkeypatch.chdir(folder)
    assert rows_of(ShardedDataset("*")) == rows
    (folder / "state.json").write_text('{\n  "_split": null\n}')
    with pytest.raises(ValueError, match=r"state.json is one JSON array or object.*leaves it out"):
        ShardedDataset("*")
    (folder / "003.arrow").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=r"003.arrow is a link to gone.*Restore"):
        ShardedDataset("*.arrow")


def test_a_dataset_dropped_while_it_fetches_leaves_nothing(tmp_path, monkeypatch):
    pattern, _ = corpus(tmp_path / "data", "parquet")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    dataset = ShardedDataset(pattern)
    is_fetching, is_dropped = threading.Event(), threading.Event()

    def lock_when_dropped(path, **options):
        if options:  # Only the threads give a timeout.
            is_fetching.set()
            is_dropped.wait(60)
        return FileLock(path, **options)

    monkeypatch.setattr(block_cache, "FileLock", lock_when_dropped)
    dataset[next(iter(stoker.ShardSampler(dataset)))]
    [thread] = dataset._rows._cache._threads
    assert is_fetching.wait(60)
    del dataset
    gc.collect()
    is_dropped.set()
    thread.join()
    assert os.listdir(tmp_path) == ["data"]
