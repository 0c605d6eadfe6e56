import dataclasses
import multiprocessing
import os
import random
import subprocess
import sys
import threading

import pytest
import torch
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

import stoker
from tests.helpers import Computed, assert_same, image, memory_of, run_script

pytestmark = [pytest.mark.parity, pytest.mark.slow]


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.fork
def test_local_classes_lambdas_and_shared_state(method):
    context = multiprocessing.get_context(method)
    calls, flag = context.Value("i", 0), torch.zeros(1).share_memory_()

    @dataclasses.dataclass
    class Batch:
        images: torch.Tensor

    class Refusal(Exception):
        pass

    class Local:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            with calls.get_lock():
                calls.value += 1
            flag.fill_(1)
            if index == 5:
                raise Refusal
            return image(index) + torch.rand(())

    torch.manual_seed(0)
    expected = iter(data.DataLoader(Local(), 2, num_workers=2))
    expected = [Batch(next(expected)), Batch(next(expected))]
    calls.value, flag[0] = 100, 0
    torch.manual_seed(0)
    loader = stoker.DataLoader(
        Local(),
        2,
        num_workers=2,
        collate_fn=lambda samples: Batch(torch.stack(samples)),
        worker_init_fn=lambda worker: None,
        multiprocessing_context=context,
    )
    batches = iter(loader)
    assert_same([next(batches), next(batches)], expected)
    with pytest.raises(Refusal):
        next(batches)
    assert calls.value >= 106
    assert flag.item() == 1


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_each_transport_is_really_used_and_leaves_no_name(method, any_transport):
    before = set(os.listdir("/dev/shm"))
    loader = stoker.DataLoader(Computed(20, image), num_workers=2, multiprocessing_context=method)
    batch = next(iter(loader))
    assert ("memfd:stoker" if any_transport == "memfd" else "/dev/shm/psm_") in memory_of(batch)
    assert_same(batch[0], image(0))
    assert not {name for name in os.listdir("/dev/shm") if name.startswith("psm_")} - before


@pytest.mark.slow
def test_a_dataset_of_more_tensors_than_a_fork_server_passes():
    dataset = [torch.tensor([index]) for index in range(600)]
    loader = stoker.DataLoader(dataset, 600, num_workers=1, multiprocessing_context="forkserver")
    for _ in range(2):
        assert_same(next(iter(loader)), torch.stack(dataset))


@pytest.mark.filterwarnings("ignore:Lambda function")
def test_a_datapipe_with_a_lambda():
    pipe = IterableWrapper(range(6)).sharding_filter().map(lambda n: n * n)
    loader = stoker.DataLoader(pipe, None, num_workers=2, multiprocessing_context="forkserver")
    assert list(loader) == [0, 1, 4, 9, 16, 25]


def test_a_lambda_that_holds_a_global_generator_s_method_draws_as_if_forked():
    def epoch(kind, method):
        torch.manual_seed(0)
        dataset = Computed(2, lambda index, draw=random.random: draw())
        return [*kind(dataset, None, num_workers=2, multiprocessing_context=method)]

    assert epoch(stoker.DataLoader, "forkserver") == epoch(data.DataLoader, "fork")


def test_a_dataset_that_cannot_be_pickled_says_so():
    loader = stoker.DataLoader([threading.Lock()], num_workers=2, multiprocessing_context="spawn")
    with pytest.raises(TypeError, match="pickled for workers that are not forked"):
        iter(loader)


def test_a_scripts_classes_are_imported_if_they_can_be(tmp_path):
    printed = run_script(
        tmp_path,
        """
        import threading, stoker
        LOCK = threading.Lock()  # Cannot be pickled, so `Top` has to go by name.

        class Top:
            def __len__(self): return 2
            def __getitem__(self, index):
                with LOCK:
                    return index

        if __name__ == "__main__":
            class Guarded(Top):
                def __getitem__(self, index): return Box(super().__getitem__(index))
            class Box(int): pass
            options = dict(num_workers=1, multiprocessing_context="spawn")
            loader = stoker.DataLoader(Guarded(), None, **options)
            print([(box, type(box) is Box) for box in loader])
        """,
    )
    assert printed == "[(0, True), (1, True)]\n"


@pytest.mark.slow
def test_classes_of_a_session_without_a_script():
    program = """if True:
        import stoker
        class Box(int): pass
        def collate(rows): return Box(sum(rows))
        options = dict(num_workers=1, collate_fn=collate, multiprocessing_context="spawn")
        print([type(box) is Box for box in stoker.DataLoader(range(4), 2, **options)])
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[True, True]\n"
