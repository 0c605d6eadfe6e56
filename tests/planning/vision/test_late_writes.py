"""With workers, a batch of small images is prepared by the caller and written by a thread."""

import threading
import time

import pytest
import torch
from torchvision import transforms as T

import stoker
from stoker.kernels import gather
from stoker.planning.vision.image_maker import ImageMaker
from tests.helpers import assert_parity, assert_same
from tests.planning.vision.samples import cifar

pytestmark = pytest.mark.parity

STEPS = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.ToTensor()]


def arguments(batch_size=48, *more):
    dataset = cifar(T.Compose([*more, *STEPS]), size=(32, 32), count=250)
    return dict(dataset=dataset, batch_size=batch_size, shuffle=True, num_workers=2)


def watched(monkeypatch, owner, name, before):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: (before(*given), original(*given))[1])


def is_main_thread():
    return threading.current_thread() is threading.main_thread()


@pytest.mark.parametrize(
    ("options", "caller_prepares", "caller_writes"),
    [
        (arguments(), True, False),
        (arguments(20), True, True),
        (arguments(48, T.Resize(30)), False, False),
    ],
    ids=["large batches", "small batches", "computed pixels"],
)
def test_which_thread_does_what(options, caller_prepares, caller_writes, monkeypatch):
    prepared, written = set(), set()

    def write(source, windows, *rest):
        if len(windows) == options["batch_size"]:
            written.add(is_main_thread())
            time.sleep(0.002)  # A batch that was delivered too soon would differ.

    watched(monkeypatch, ImageMaker, "make", lambda *_: prepared.add(is_main_thread()))
    watched(monkeypatch, gather, "pack", write)
    assert_parity(options.copy, (2, None), compiled=True)
    assert (prepared, written) == ({caller_prepares}, {caller_writes})


def test_a_resume_in_mid_epoch():
    loader = stoker.DataLoader(**arguments())
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    expected = list(batches)
    (resumed := stoker.DataLoader(**arguments())).load_state_dict(state)
    assert_same(list(resumed), expected)


def test_an_interrupt_while_a_batch_is_prepared_loses_nothing(monkeypatch):
    torch.manual_seed(0)
    expected = list(stoker.DataLoader(**arguments()))
    torch.manual_seed(0)
    batches = iter(stoker.DataLoader(**arguments()))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        watched(patch, ImageMaker, "make", interrupt)
        with pytest.raises(KeyboardInterrupt):
            next(batches)
    assert_same(list(batches), expected)


def test_a_write_that_fails_is_an_error(monkeypatch):
    watched(monkeypatch, gather, "pack", lambda *_: is_main_thread() or 1 / 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        list(stoker.DataLoader(**arguments()))


def test_a_batch_from_inference_mode_can_be_trained_on():
    with torch.inference_mode():
        images, labels = next(iter(stoker.DataLoader(**arguments())))
    assert not images.is_inference()
    assert not labels.is_inference()
