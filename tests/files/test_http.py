"""Files on an HTTP server on loopback: faults, forks and fetching ahead."""

import pytest
from torch.utils import data

import stoker
from stoker import ShardedDataset, ShardSampler
from stoker.files import storage
from tests.files.corpora import corpus, rows_of, serve, write_tar

pytest.importorskip("aiohttp")


@pytest.fixture
def server(tmp_path):
    with serve(tmp_path) as server:
        _, server.rows = corpus(tmp_path, "parquet", files=2, count=60)
        server.pattern = f"{server.url}/{{000..001}}.parquet?download=1"
        yield server


@pytest.mark.parametrize("fault", [503, 429, "reset", "short", "silence"])
def test_a_passing_fault_changes_nothing(server, monkeypatch, fault):
    monkeypatch.setattr(storage, "_HTTP_TIMEOUT", 0.2)
    failing = (1, 2, 3, 4, 9, 10, 20, 21) if fault != "silence" else (9, 20)
    server.fault = lambda number: fault if number in failing else None
    assert rows_of(ShardedDataset(server.pattern)) == server.rows
    assert len(server.requests) > max(failing)


def test_a_lasting_fault_is_named_and_is_not_taken_for_damage(server):
    server.fault = lambda number: 503 if number > 3 else None
    with pytest.raises(OSError, match=r"cannot read http.*parquet.*503"):
        ShardedDataset(server.pattern)
    server.fault = lambda number: None
    dataset = ShardedDataset(server.pattern)
    assert dataset[0] == server.rows[0]
    for fault, words in ((403, "403"), ("whole", "range of bytes")):
        server.fault = lambda number, fault=fault: fault
        server.requests.clear()
        with pytest.raises(OSError, match=rf"001.parquet.*{words}.*row 5"):
            dataset[65]
        assert len(server.requests) == 1
    with pytest.raises(FileNotFoundError, match="does not exist"):
        ShardedDataset(f"{server.url}/absent.parquet")


@pytest.mark.fork
@pytest.mark.parametrize("kind", [data, stoker])
def test_forked_workers_leave_the_parents_connections_alone(server, kind):
    dataset = ShardedDataset(server.pattern, columns=["id"])
    server.requests.clear()
    dataset[0]
    sampler = ShardSampler(dataset, window=3)
    loader = kind.DataLoader(dataset, 4, sampler=sampler, num_workers=2)
    assert [n for batch in loader for n in batch["id"].tolist()] == list(sampler)
    assert len(server.requests) == 12
    assert ShardedDataset(server.pattern)[119] == server.rows[119]


@pytest.mark.parametrize("is_shuffled", [True, False])
def test_blocks_are_fetched_before_they_are_asked_for(server, is_shuffled):
    dataset = ShardedDataset(server.pattern, columns=["id"])
    server.requests.clear()
    for index in [next(iter(ShardSampler(dataset, window=3)))] if is_shuffled else range(11):
        dataset[index]
    with server.changed:
        assert server.changed.wait_for(lambda: len(set(server.requests)) == 6, timeout=60)


def test_a_replaced_file_is_indexed_again_though_its_server_gives_no_version(server):
    for rows in ([b"1"], [b"22", b"333"]):
        write_tar(server.folder / "0.tar", [(f"{n}.x", each) for n, each in enumerate(rows)])
        assert rows_of(ShardedDataset(f"{server.url}/0.tar")) == [{"x": each} for each in rows]
