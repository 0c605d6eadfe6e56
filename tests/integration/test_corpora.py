"""`PackedDataset` and `ShardedDataset` beside other libraries, and in spawned workers."""

import datasets
import pytest
import torch
import transformers
import webdataset
from torch.utils import data

import stoker
from stoker import PackedDataset, ShardedDataset, ShardSampler
from tests.files.corpora import documents, rows_of
from tests.files.test_loading import mixed
from tests.files.test_packed import by_hand
from tests.helpers import assert_same


def test_a_hugging_face_dataset_is_packed_in_its_own_order():
    plain = datasets.Dataset.from_list(documents(1200))
    reverse = plain.with_transform(lambda rows: {"input_ids": [r[::-1] for r in rows["input_ids"]]})
    for dataset in (plain, plain.shuffle(0).select(range(90)), plain.with_format("torch"), reverse):
        lists = [torch.as_tensor(row["input_ids"]).long().tolist() for row in dataset]
        assert_same(rows_of(PackedDataset(dataset, 64, separator=1)), by_hand(lists, 64, 1))


def test_the_files_that_hugging_face_saves_are_read(tmp_path):
    datasets.Dataset.from_list(rows := documents(1200)).save_to_disk(tmp_path, num_shards=2)
    assert rows_of(ShardedDataset(f"{tmp_path}/*.arrow")) == rows


def test_the_files_that_webdataset_writes_are_read(tmp_path):
    rows = [{"__key__": f"a/{n}", "txt": b"%d" % n, "seg.png": b"x" * n} for n in range(5)]
    with webdataset.TarWriter(str(tmp_path / "0.tar"), encoder=False) as writer:
        for row in rows:
            writer.write(row)
    assert rows_of(ShardedDataset(tmp_path / "0.tar", columns=list(rows[0]))) == rows


def test_a_model_sees_each_document_of_a_row_alone():
    lists = [[3, 4, 5], [6, 7], [8, 9, 3, 4]]
    batch = {name: values[None] for name, values in PackedDataset(lists, 9)[0].items()}
    flattened = transformers.DataCollatorWithFlattening()([{"input_ids": ids} for ids in lists])
    assert_same(batch, {name: flattened[name] for name in batch})

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=10, num_hidden_layers=1, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    alone = torch.cat([model(torch.tensor([ids])).logits for ids in lists], 1)
    torch.testing.assert_close(model(**batch).logits, alone)


@pytest.mark.parametrize("kind", [data, stoker])
def test_spawned_workers_read_the_same(tmp_path, kind):
    dataset = mixed(tmp_path)
    sampler = ShardSampler(dataset, window=3)
    loader = kind.DataLoader(
        dataset, 8, sampler=sampler, num_workers=2, multiprocessing_context="spawn"
    )
    assert_same(list(loader), list(data.DataLoader(dataset, 8, sampler=sampler)))
