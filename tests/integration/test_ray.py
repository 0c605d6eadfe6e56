"""Workers on a real cluster of two nodes give what workers on this machine give."""

import contextlib
import ctypes
import os
import pickle
import random
import select
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import ray
import torch
import torch.distributed as dist
from ray.cluster_utils import Cluster
from torchvision import datasets, transforms

import stoker
from stoker import _linux
from stoker.integrations.ray import RayExecutor, actors
from stoker.transport import unconverted
from tests.helpers import (
    Computed,
    Stream,
    assert_parity,
    assert_same,
    despite_timeouts,
    image,
    run_script,
)
from tests.planning.vision.samples import write_photos
from tests.resuming import Counting, Noisy, Rewinding, as_stream, assert_resumes

pytestmark = pytest.mark.usefixtures("cluster")
_QUICK_TO_MISS_A_NODE = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}


def add_node(cluster, name, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NODE", name)
        return cluster.add_node(num_cpus=2, object_store_memory=200 << 20, **options)


@pytest.fixture(scope="module")
def cluster(quiet_ray):
    cluster = Cluster()
    try:
        add_node(cluster, "first", include_dashboard=False, _system_config=_QUICK_TO_MISS_A_NODE)
        add_node(cluster, "second", resources={"second": 2})
        ray.init(cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(scope="module")
def executor(cluster):
    """One actor on each node, kept for all tests, as starting them takes seconds."""
    with RayExecutor(num_cpus=1.1) as executor, pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor, "_release", lambda: None)
        yield executor


def on(executor, dataset, *arguments, **options):
    return stoker.DataLoader(dataset, *arguments, **{"num_workers": 2} | options, executor=executor)


def nodes(executor):
    return [*on(executor, Computed(2, lambda index: os.environ["NODE"]), None)]


def await_end(pid):
    with contextlib.suppress(ProcessLookupError), open(_linux.pidfd_open(pid)) as process:
        assert select.select([process], [], [], 30)[0]


def test_the_workers_are_on_both_nodes(executor):
    assert sorted(nodes(executor)) == ["first", "second"]
    assert "in 2 worker processes on Ray" in str(on(executor, range(4)).explain())


def large(index):
    return {
        "image": image(index) + torch.rand(()),
        "array": np.random.rand(5000),
        "name": str(index),
    }


ARGUMENTS = {
    "draws": {"dataset": Noisy(9), "batch_size": 2, "shuffle": True},
    "persistent": {"dataset": Noisy(9), "batch_size": 2, "persistent_workers": True},
    "a fresh copy each epoch": {"dataset": Counting(), "worker_init_fn": np.random.seed},
    "large": {"dataset": Computed(7, large), "batch_size": 3},
    "arrays": {"dataset": Computed(5, large), "collate_fn": lambda samples: samples},
    "stream": {
        "dataset": Stream(lambda worker: range(worker * 10, 5 + worker * 7)),
        "batch_size": 2,
    },
    "odd indices": {"dataset": Computed(3, repr), "sampler": [Path("a"), (1, 2), np.int8(3)]},
    "global generators' own methods": {
        "dataset": Computed(4, lambda _, held=(random.random, np.random.rand): [f() for f in held])
    },
    "errors": {"dataset": Computed(6, lambda index: 1 // (index % 3))},
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_batches_are_torch_s(executor, name):
    arguments = ARGUMENTS[name] | {"num_workers": 2}
    assert_parity(lambda: arguments, (None, 1, None), executor=executor)


def test_a_plan_runs_on_the_nodes_and_sends_bytes(executor, tmp_path):
    steps = (
        transforms.RandomResizedCrop(24),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
    )
    photos = datasets.ImageFolder(write_photos(tmp_path), transforms.Compose(steps))
    arguments = {"dataset": photos, "batch_size": 3, "shuffle": True, "num_workers": 2}
    with mock.patch.object(unconverted, "_with_numpy", wraps=unconverted._with_numpy) as convert:
        assert_parity(lambda: arguments, level="full", executor=executor)
    assert convert.call_count == 6

    def break_the_original(worker):
        sys.modules["stoker.fetching.fetchers"].MapFetcher._finish = None

    assert len([*on(executor, photos, 4, worker_init_fn=break_the_original)]) == 2
    with pytest.raises(TypeError, match="not callable"):
        list(on(executor, photos, 4, worker_init_fn=break_the_original, optimize=False))


def test_options_and_settings_reach_the_workers(executor, monkeypatch, tmp_path):
    class Local:
        def __init__(self, number):
            self.number = number

    def sample(index):
        return Local(index), torch.rand(2), os.environ["RANK"], Path("here").read_text()

    monkeypatch.chdir(tmp_path)
    Path("here").write_text("read")
    monkeypatch.setenv("RANK", "7")
    collators = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(collators, Local, lambda batch, **_: batch[0])
    torch.set_default_dtype(torch.float64)
    try:
        local, *rest = next(iter(on(executor, Computed(4, sample), 2, seed=1)))
        assert type(local) is Local
        assert_same(rest, next(iter(stoker.DataLoader(Computed(4, sample), 2, seed=1)))[1:])
    finally:
        torch.set_default_dtype(torch.float32)
    slow = Computed(12, lambda index: time.sleep(0.01) or index)
    assert [*on(executor, slow, None, concurrency=4)] == [*range(12)]


def test_a_stream_learns_its_rank_from_torch(executor, monkeypatch):
    monkeypatch.setattr(dist.distributed_c10d._world, "default_pg", dist.ProcessGroup(1, 3))
    stream = Stream(lambda worker: range(dist.get_rank(), 8, dist.get_world_size()))
    assert [*on(executor, stream, None, num_workers=1)] == [1, 4, 7]
    monkeypatch.undo()
    assert [*on(executor, Computed(2, lambda _: dist.is_initialized()), None)] == [False] * 2


def test_loaders_that_share_actors_have_their_own_copies_of_a_class(executor):
    class Data:
        mode = None

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return self.mode

    loaders = {mode: on(executor, Data(), None) for mode in ("train", "check")}
    for Data.mode in [*loaders] * 2:
        assert [*loaders[Data.mode]] == [Data.mode]


def test_the_script_of_a_spawned_rank(executor, monkeypatch):
    script = type(sys)("__mp_main__")
    exec("class Index(int): pass\ndef sample(index): return index", vars(script))
    for name in ("__main__", "__mp_main__"):
        monkeypatch.setitem(sys.modules, name, script)
    [index] = on(executor, Computed(1, script.sample), None, sampler=[script.Index(0)])
    assert type(index) is script.Index


def test_the_main_process_s_folders_come_before_installed_packages(executor, monkeypatch, tmp_path):
    (tmp_path / "this.py").write_text("mine = True")
    monkeypatch.syspath_prepend(tmp_path)
    assert [*on(executor, Computed(1, lambda _: __import__("this").mine), None)] == [True]


def test_unpickling_is_no_part_of_the_timeout(executor):
    class Slow:
        def __reduce__(self):
            return time.sleep, (9,)

    # The worker's own start is part of it, and can take seconds on a busy machine.
    assert [*on(executor, [Slow()], None, num_workers=1, timeout=8)] == [None]


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"seed": 1}], ids=str)
def test_it_resumes_and_its_states_are_those_of_local_workers(executor, options):
    def local():
        return stoker.DataLoader(Noisy(), 2, True, num_workers=2, **options)

    assert_resumes(lambda: on(executor, Noisy(), 2, True, **options), local)
    assert_resumes(local, lambda: on(executor, Noisy(), 2, True, **options))


def test_batches_are_the_user_s(executor):
    kept = []
    for batch in on(
        executor, Computed(40, large), 2, collate_fn=lambda samples: samples[0], seed=0
    ):
        batch["image"] += 1
        batch["array"] += 1
        kept.append(batch)
    for ours, fresh in zip(
        kept,
        stoker.DataLoader(Computed(40, large), 2, collate_fn=lambda s: s[0], seed=0),
        strict=True,
    ):
        assert_same(ours, fresh | {"image": fresh["image"] + 1, "array": fresh["array"] + 1})


class Logged:
    def __init__(self, folder):
        self.folder, self.values = folder, np.arange(100_000)

    def __setstate__(self, state):
        vars(self).update(state)
        self.log("unpickled")

    def log(self, what):
        with open(self.folder / what, "a") as file:
            file.write(".")

    def __len__(self):
        return 30

    def __getitem__(self, index):
        self.log("read")
        self.values[index] *= 2
        return self.values[index]


def test_the_dataset_is_sent_once_until_it_changes(executor, tmp_path, monkeypatch):
    put, stored = ray.put, []
    monkeypatch.setattr(ray, "put", lambda value: stored.append(None) or put(value))
    loader = on(executor, dataset := Logged(tmp_path), None)
    assert [*loader] == [*loader] == [*range(0, 60, 2)]
    assert (len(stored), (tmp_path / "unpickled").read_text()) == (1, "..")
    dataset.values += 1
    assert [*loader] == [*range(2, 62, 2)]
    assert len(stored) == 2


def test_prefetch_is_bounded_and_workers_end_with_their_epoch(executor, tmp_path):
    batches = iter(loader := on(executor, Logged(tmp_path), None, prefetch_factor=3))
    next(batches)
    assert min(loader.stats().worker_memory) > 0
    del batches
    assert 1 <= len((tmp_path / "read").read_text()) <= 1 + 2 * 3
    pids = [*on(executor, Computed(2, lambda index: os.getpid()), None)]
    assert not any(map(psutil.pid_exists, pids))


def test_a_file_that_one_node_lacks(executor, tmp_path):
    (tmp_path / "first").write_text("there")
    dataset = Computed(4, lambda index: (tmp_path / os.environ["NODE"]).read_text())
    with pytest.raises(FileNotFoundError, match=r"on Ray node \w{8} .*Every node needs"):
        list(on(executor, dataset))


def test_a_module_that_the_nodes_lack(executor, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def sample(index): return index")
    monkeypatch.syspath_prepend(tmp_path)
    dataset = Computed(4, __import__("only_here").sample)
    (tmp_path / "only_here.py").unlink()
    with pytest.raises(ModuleNotFoundError, match=r"only_here(.|\n)*runtime_env"):
        list(on(executor, dataset))


def test_what_cannot_leave_this_machine(executor):
    for held, kind in ((ray.put(1), TypeError), (torch.multiprocessing.Value("i"), RuntimeError)):
        with pytest.raises(kind, match="pickled for workers on Ray"):
            iter(on(executor, [held]))
    shared = torch.zeros(2).share_memory_()
    loader = on(executor, Computed(2, lambda index: shared[index]), persistent_workers=True)
    assert len([*loader, *loader]) == 4
    shared += 1
    with pytest.raises(RuntimeError, match="shared memory that the dataset holds has changed"):
        iter(loader)


def test_a_crash_and_a_hang_name_their_sample(executor, tmp_path):
    crashing = Computed(8, lambda index: ctypes.string_at(0) if index == 5 else index)
    with pytest.warns(stoker.DataWarning, match="on Ray node .* SIGSEGV"):
        assert [*on(executor, crashing, None, skip_errors=1)] == [0, 1, 2, 3, 4, 6, 7]
    os.mkfifo(pipe := tmp_path / "pipe")
    hanging = Computed(4, lambda index: index or len(pipe.read_bytes()))
    batches = iter(on(executor, hanging, None, timeout=0.5))
    # Opening waits for the worker, which then reads until the pipe is closed.
    stuck = r"on Ray node .* on sample 0(.|\n)*<lambda>"
    with pipe.open("wb"), pytest.raises(RuntimeError, match=stuck):
        next(batches)
    assert despite_timeouts(batches) == [0, 1, 2, 3]


def test_too_few_cpus_are_an_error_and_not_a_wait(executor):
    with pytest.raises(stoker.WorkerError, match=r"5 workers on Ray: each needs 1 CPU.* has 4 CPU"):
        iter(on(RayExecutor(), range(4), num_workers=5))
    nodes(executor)
    with pytest.raises(stoker.WorkerError, match="room left for 0 of them"):
        iter(on(RayExecutor(), range(4)))


def test_an_actor_where_it_is_asked_for_is_given_back_and_must_be_alike(executor, monkeypatch):
    own = pickle.loads(pickle.dumps(RayExecutor(num_cpus=0.5, resources={"second": 1})))
    dataset = Computed(1, lambda index: (os.environ["NODE"], os.getppid()))
    with on(own, dataset, None, num_workers=1) as loader:
        [(node, pid)] = loader
        assert (node, [*loader]) == ("second", [[node, pid]])
    await_end(pid)
    monkeypatch.setattr(actors, "versions", lambda: {"numpy": "1.0"})
    with pytest.raises(stoker.WorkerError, match=r"it has numpy \d.* the trainer has 1\.0"):
        iter(loader)


def test_a_main_process_that_is_killed_gives_its_cpus_back():
    @ray.remote(num_cpus=0)
    class Trainer:
        def train(self):
            self.executor = RayExecutor(num_cpus=0.5, resources={"second": 2})
            dataset = Computed(1, lambda index: os.getppid())
            return [*stoker.DataLoader(dataset, None, num_workers=1, executor=self.executor)]

    [pid] = ray.get((trainer := Trainer.remote()).train.remote())
    ray.kill(trainer)
    await_end(pid)
    group = ray.util.placement_group([{"second": 2}])
    assert group.wait(30)
    ray.util.remove_placement_group(group)


def test_an_actor_that_is_lost_between_epochs_is_not_used(executor):
    stream = Stream(lambda worker: [(worker, os.getppid())])
    with on(own := RayExecutor(num_cpus=0.5), stream, None, num_workers=1) as loader:
        [(_, pid)] = loader
        ray.kill(own._actor_pool.actors[0].handle)
        await_end(pid)
        [(_, other)] = loader
        assert (other != pid, loader.stats().restarts) == (True, 0)
        ray.kill(own._actor_pool.actors[0].handle)
        await_end(other)
        own._needs["gone"] = 1
        with pytest.raises(stoker.WorkerError, match=r"Every Ray actor .* was lost.* 0 gone"):
            iter(loader)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_workers": 0}, "number of workers"),
        ({"num_workers": "auto"}, "number of workers"),
        ({"cache": "1GB"}, "cache="),
    ],
)
def test_options_that_do_not_go_with_it(options, words):
    with pytest.raises(ValueError, match=words):
        on(RayExecutor(), range(4), **options)
    with pytest.raises(ValueError, match="num_cpus should be a positive number"):
        RayExecutor(num_cpus=0)


def test_loaders_that_others_build(executor):
    dataset = Computed(2, lambda index: os.environ.get("NODE", "here"))
    stoker.install(executor=executor)
    try:
        made = [[*torch.utils.data.DataLoader(dataset, None, num_workers=n)] for n in (2, 0)]
    finally:
        stoker.uninstall()
    assert list(map(sorted, made)) == [["first", "second"], ["here", "here"]]


def test_without_ray(tmp_path):
    source = """
        import sys
        sys.modules["ray"] = None
        try:
            import stoker.integrations.ray
        except ImportError as error:
            print(error)
    """
    assert "RayExecutor needs Ray" in run_script(tmp_path, source)


def test_a_node_that_is_removed_in_mid_epoch_changes_nothing(cluster, executor):
    datasets = Computed(40, large), as_stream(Rewinding, 24)
    torch.manual_seed(0)
    local = [stoker.DataLoader(dataset, 2, num_workers=2) for dataset in datasets]
    expected = [[*zip(*local, strict=False)] for _ in range(2)]
    loaders, seen = [on(executor, dataset, 2) for dataset in datasets], []
    actors = dict(on(executor, Computed(2, lambda _: (os.environ["NODE"], os.getppid())), None))
    torch.manual_seed(0)
    with pytest.warns(stoker.DataWarning, match="on Ray node .* was lost"):  # noqa: PT031
        for pair in zip(*loaders, strict=False):
            if len(seen := [*seen, pair]) == 3:
                cluster.remove_node(cluster.list_all_nodes()[1], allow_graceful=False)
                await_end(actors["second"])
    assert [loader.stats().restarts for loader in loaders] == [1, 1]
    assert_same([seen, [*zip(*loaders, strict=False)]], expected)
    assert nodes(executor) == ["first", "first"]
    add_node(cluster, "third")
    deadline = time.monotonic() + 30
    while "third" not in nodes(executor):  # Ray tells of its room a little later.
        assert time.monotonic() < deadline
