"""`PackedDataset`, beside packing that is written out in Python."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import ConcatDataset, PackedDataset, ShardedDataset
from stoker.files import records, token_sources
from tests.files.corpora import TABLES, corpus, count_reads, documents, rows_of, write
from tests.helpers import Computed, Stream, assert_same


def by_hand(lists, length, separator=None):
    ending = [] if separator is None else [separator]
    tokens = [(token, n) for n, ids in enumerate(lists) for token in [*(ids or ()), *ending]]
    rows = []
    for start in range(0, len(tokens) - length + 1, length):
        row = {"input_ids": [], "position_ids": [], "labels": []}
        for _, group in itertools.groupby(tokens[start : start + length], lambda pair: pair[1]):
            ids = [token for token, _ in group]
            row["input_ids"] += ids
            row["position_ids"] += range(len(ids))
            row["labels"] += [-100, *ids[1:]]
        rows.append({name: torch.tensor(values) for name, values in row.items()})
    return rows


@settings(max_examples=40)
@given(
    lists=st.lists(st.none() | st.lists(st.integers(0, 60_000), max_size=9), max_size=25),
    length=st.integers(1, 16),
    separator=st.sampled_from([None, 0, -1, 70_000]),
    extension=st.sampled_from(TABLES),
    kind=st.sampled_from([pa.list_(pa.uint16()), pa.large_list(pa.int64())]),
    block=st.integers(1, 6),
    cut=st.integers(0, 25),
)
def test_rows_are_those_of_packing_by_hand(
    tmp_path_factory, lists, length, separator, extension, kind, block, cut
):
    folder = tmp_path_factory.mktemp("packed")
    for name, part in (("a", lists[:cut]), ("b", lists[cut:])):
        table = pa.table({"ids": pa.array(part, kind)})
        write(
            folder / f"{name}.{extension}",
            table.to_pylist() if "json" in extension else table,
            block,
        )
    expected = by_hand(lists, length, separator)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_sources, "_MIN_HEAD", 1)
        patch.setattr(records, "_JSON_BLOCK_BYTES", 30 * block)
        for dataset in (ShardedDataset(f"{folder}/*"), lists):
            packed = PackedDataset(dataset, length, column="ids", separator=separator)
            assert_same(rows_of(packed), expected)
            assert sorted(stoker.ShardSampler(packed, window=2)) == list(range(len(expected)))


def test_any_map_style_dataset_is_packed(tmp_path):
    pattern, rows = corpus(tmp_path, "parquet")
    lists = [row["input_ids"] for row in rows]
    files = ShardedDataset(pattern)
    for dataset, expected in [
        (rows, lists),
        ([np.array(ids, np.uint16) for ids in lists], lists),
        ([{"input_ids": torch.tensor(ids)} for ids in lists], lists),
        (ConcatDataset([files, files]), lists + lists),
        (stoker.Subset(files, range(74, 0, -2)), lists[74:0:-2]),
        (
            ShardedDataset(pattern, transform=lambda row: [row["id"]] * 3),
            [[n] * 3 for n in range(75)],
        ),
    ]:
        packed = PackedDataset(dataset, 32, separator=1)
        order = list(stoker.ShardSampler(packed, window=2))
        found = {index: packed[index] for index in order}
        assert_same([found[index] for index in sorted(order)], by_hand(expected, 32, 1))


def test_a_row_is_the_users_to_change(tmp_path):
    pattern, rows = corpus(tmp_path, "parquet")
    packed = PackedDataset(ShardedDataset(pattern), 8)
    for values in packed[0].values():
        values.zero_()
    assert_same(packed[0], by_hand([row["input_ids"] for row in rows], 8)[0])


def test_tokens_are_counted_once_for_any_usual_length_and_separator(tmp_path, monkeypatch):
    dataset = ShardedDataset(corpus(tmp_path, "parquet")[0])
    read = count_reads(monkeypatch)
    PackedDataset(dataset, 16)
    once = read.value
    PackedDataset(dataset, 64, separator=1)
    assert read.value == once > 0


@pytest.mark.parametrize("place", [7, 29])
@pytest.mark.parametrize("line", ["{", '{"input_ids": [1, null]}', '{"input_ids": [1.5]}', "{}"])
def test_a_damaged_document_fails_only_its_row_even_in_the_remainder(tmp_path, place, line):
    path = write(tmp_path / "0.jsonl", [{"input_ids": [5] * 3}] * 30)
    lines = path.read_text().splitlines()
    lines[place] = line
    path.write_text("\n".join(lines))
    packed = PackedDataset(ShardedDataset(path), 10)
    with pytest.raises(ValueError, match=f"row {place} of {path}"):
        list(stoker.DataLoader(packed, 2))
    loader = stoker.DataLoader(packed, 3, skip_errors=1)
    kept = torch.cat([batch["input_ids"] for batch in loader])
    assert f"row {place} of" in loader.stats().skip_reasons[0]
    assert kept.tolist() == [[5] * 10] * (7 if place == 7 else 8)


def test_a_damaged_shard_fails_one_row(tmp_path):
    pattern, _ = corpus(tmp_path, "parquet")
    (tmp_path / "001.parquet").write_bytes(b"<html>")
    loader = stoker.DataLoader(
        packed := PackedDataset(ShardedDataset(pattern), 16), 8, skip_errors=1
    )
    assert sum(len(batch["labels"]) for batch in loader) == len(packed) - 1
    assert f"row 0 of {tmp_path}/001.parquet" in loader.stats().skip_reasons[0]


def test_a_corpus_of_text_is_refused_before_it_is_all_read(tmp_path, monkeypatch):
    path = write(tmp_path / "0.parquet", [{"text": str(n)} for n in range(9000)], block=1000)
    datasets = [ShardedDataset(path), ShardedDataset(path, transform=dict)]
    read = count_reads(monkeypatch)
    for dataset in datasets:
        read.value = 0
        with pytest.raises(ValueError, match=r"row 0 of .*Tokenise it first.?$"):
            PackedDataset(dataset, 8, column="text")
        assert read.value < path.stat().st_size / 3


def test_what_cannot_be_packed_says_why(tmp_path):
    texts = ShardedDataset(write(tmp_path / "text.parquet", [{"text": "a", "id": 1}] * 3))
    chosen = ShardedDataset(write(tmp_path / "0.parquet", documents(3)), columns=["id"])
    for dataset, options, kind, words in [
        (texts, {}, ValueError, "text.parquet has no column 'input_ids'. It has 'text', 'id'"),
        (texts, {"column": "text"}, ValueError, "Tokenise it first"),
        (texts, {"column": "id"}, ValueError, "not a list of token ids"),
        (chosen, {}, ValueError, r"made with columns=\['id'\]"),
        ([{"ids": [1]}], {}, ValueError, "no column 'input_ids'. It has 'ids'"),
        (Stream(None), {}, TypeError, "map-style"),
        ([[1]], {"separator": "</s>"}, TypeError, "one token's id"),
        ([[1]], {"length": 0}, ValueError, "positive integer"),
    ]:
        with pytest.raises(kind, match=words):
            PackedDataset(dataset, **{"length": 2, **options})
    lengths = itertools.count(4)
    with pytest.raises(ValueError, match="another length than when"):
        PackedDataset(Computed(2, lambda index: [1] * next(lengths)), 2)[0]


def test_a_damaged_block_leaves_no_rows_of_separators(tmp_path):
    path = write(tmp_path / "0.parquet", [{"input_ids": [5, 6, 7]}] * 300, block=100)
    page = pa.parquet.read_metadata(path).row_group(1).column(0).data_page_offset
    data = path.read_bytes()
    path.write_bytes(data[:page] + b"\xff" * 30 + data[page + 30 :])
    packed = PackedDataset(ShardedDataset(path), 8, separator=1)
    loader = stoker.DataLoader(packed, 4, skip_errors=1)
    rows = [sorted(row) for batch in loader for row in batch["input_ids"].tolist()]
    assert rows == [[1, 1, 5, 5, 6, 6, 7, 7]] * 99
    assert f"row 100 of {path}" in loader.stats().skip_reasons[0]


def test_skip_errors_is_advised_only_where_it_helps(tmp_path):
    sound = write(tmp_path / "0.jsonl", [{"input_ids": [5] * 1000}])
    (junk := tmp_path / "1.jsonl").write_text("<p>\n" * 200)
    loader = stoker.DataLoader(PackedDataset(ShardedDataset([sound, junk]), 500), 3, skip_errors=1)
    assert [batch["input_ids"].tolist() for batch in loader] == [[[5] * 500] * 2]
    other = write(tmp_path / "2.jsonl", [{"id": 0}] * 200)
    for files in (junk, [sound, other]):
        with pytest.raises(ValueError, match=r"row 0 of .*column=.*leave it out.$"):
            PackedDataset(ShardedDataset(files), 500)
