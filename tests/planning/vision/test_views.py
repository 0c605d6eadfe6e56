"""Several views of small images are made a batch at a time, with the draws in torch's order."""

import pytest
from PIL import Image
from torch.utils import data
from torchvision import transforms as T

import stoker
from stoker.planning.vision.runner import Runner
from tests.helpers import assert_parity, assert_same
from tests.planning.programs.notebook import SIZE, define
from tests.planning.vision.samples import cifar, noise

pytestmark = pytest.mark.parity

WEAK = T.Compose([T.RandomCrop(10, padding=2), T.RandomHorizontalFlip(), T.ToTensor()])
JITTER = T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8)
STRONG = T.Compose([T.RandomResizedCrop(9), JITTER, T.RandomGrayscale(0.2), T.ToTensor()])
ERASING = T.Compose([T.RandAugment(), T.ToTensor(), T.RandomErasing(value="random")])


class Views:
    def __init__(self, *transforms):
        self.transforms = transforms

    def __call__(self, image):
        return [transform(image) for transform in self.transforms]


@pytest.fixture
def never_in_turn(monkeypatch):
    monkeypatch.setattr(Runner, "run", None)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("views", [(WEAK, WEAK), (STRONG, STRONG), (WEAK, STRONG, WEAK)])
@pytest.mark.usefixtures("never_in_turn")
def test_views_of_one_image(views, workers):
    options = dict(dataset=cifar(Views(*views)), batch_size=5, shuffle=True, num_workers=workers)
    assert_parity(lambda: options, level="full", compiled=True)


@pytest.mark.parametrize("views", [(WEAK, WEAK), (WEAK, STRONG)])
@pytest.mark.usefixtures("never_in_turn")
def test_under_a_seed(views):
    ours, plain = (
        stoker.DataLoader(cifar(Views(*views)), 5, seed=1, optimize=each) for each in (True, False)
    )
    assert_same(list(ours), list(plain))
    assert ours.stats().compiled_batches == 2


@pytest.mark.usefixtures("never_in_turn")
def test_different_images_that_are_returned_in_another_order():
    body = """
        first = self.strong(Image.fromarray(self.pixels[i]))
        second = self.weak(Image.fromarray(self.pixels[self.partners[i]]))
        return {"second": second, "first": (first, i)}
    """
    attributes = dict(pixels=noise(SIZE, 12, 10, 3), partners=[*range(SIZE)][::-1])
    dataset = define(body, names={"Image": Image}, weak=WEAK, strong=STRONG, **attributes)
    assert_parity(lambda: dict(dataset=dataset, batch_size=6), level="full", compiled=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_last_batch_of_one(workers):
    options = dict(dataset=cifar(Views(WEAK, STRONG)), batch_size=3, num_workers=workers)
    assert_parity(lambda: options, level="full")


@pytest.mark.parametrize(
    "options",
    [
        dict(dataset=cifar(Views(WEAK, ERASING))),
        dict(dataset=cifar(Views(WEAK, WEAK)), collate_fn=list),
        dict(dataset=data.ConcatDataset([cifar(Views(WEAK, WEAK)) for _ in range(2)])),
    ],
    ids=["a step goes in turn", "collate_fn", "ConcatDataset"],
)
def test_other_views_are_made_for_each_sample(options):
    assert_parity(lambda: dict(batch_size=4, shuffle=True, **options), level="partial")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stack_dataset_draws_for_one_member_after_another(workers):
    for dataset in (
        data.StackDataset(cifar(WEAK), cifar(STRONG)),
        data.Subset(data.StackDataset(a=cifar(WEAK), b=cifar(WEAK)), range(9)),
    ):
        options = dict(dataset=dataset, batch_size=5, num_workers=workers)
        assert_parity(options.copy, level="partial")
