"""Random datasets that mix transforms with code that draws, mutates, rebinds and raises.

Each sample carries a log of all that the code could observe, so comparing batches compares that.
"""

import random

import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional, v2

from tests.helpers import assert_parity
from tests.planning.programs.notebook import define
from tests.planning.vision.samples import noise

MEMBERS = """
    def look(self, x):
        if isinstance(x, Image.Image):
            seen = type(x), x.mode, x.size, x.info, x.tobytes()
        else:
            seen = type(x), x.dtype, x.shape, x.stride(), x.float().numpy().tobytes()
        self.log.append(repr([seen, [x is image for image in self.images]]))
        return x

    def stain(self, x):
        if isinstance(x, Image.Image):
            x.putpixel((0, 0), int(torch.randint(256, ())))
        else:
            x[0, 0, 0] = 1
        return x

    def draw(self, x):
        self.log.append(repr([torch.rand(()).item(), random.random(), np.random.rand()]))
        return x

    def rebind(self, x):
        self.first, self.second = self.second, self.first
        return x

    def reorder(self, x):
        self.first.transforms.reverse()
        return x

    def adjust(self, x):
        self.flip.p = 1.3 - self.flip.p
        return x

    def fail(self, x):
        if random.random() < 0.2:
            raise KeyError(len(self.log))
        return x

    def __hidden(self, x, transform=None):
        return (transform or self.second)(x)
"""
EFFECTS = ["look", "stain", "draw", "rebind", "reorder", "adjust", "fail"]
STATEMENTS = [
    *(f"x = self.{name}(x)" for name in EFFECTS),
    "x = self.first(x)",
    "x = self.first(x)",
    "x = self.__hidden(x)",
    "x = self.flip(x)",
    "x = [self.look(t(x)) for t in (self.first, self.second)][i % 2]",
    "x = (lambda image: self.second(image))(x)",
    "if i % 3:\n    x = self.first(x)",
    "try:\n    x = self.fail(self.second(x))\nexcept KeyError:\n    self.look(x)",
    "torch.manual_seed(i)",
    "self.look(self.last(x))",
    "self.look(functional.to_tensor(x.resize((160, 161), 0)))",
    "self.look(x.resize((170, 160), i % 4))",
    "x = x.convert('L' if i % 2 else 'RGB')",
    "x.info['dpi'] = i",
    "x = transforms.Resize(5 + i % 2)(x)",
]
STAGES = [
    lambda t: t.Resize((6, 7)),
    lambda t: t.Resize(6, transforms.InterpolationMode.BICUBIC),
    lambda t: t.Resize((1, 4)),
    lambda t: t.RandomResizedCrop(6),
    lambda t: t.CenterCrop(6),
    lambda t: t.RandomCrop(6, padding=1, pad_if_needed=True),
    lambda t: t.Pad(0),
    lambda t: t.RandomVerticalFlip(),
    lambda t: t.ColorJitter(0.3, 0.3),
    lambda t: t.ColorJitter(hue=0.2),
    lambda t: t.Grayscale(),
    lambda t: t.RandomRotation(20),
    lambda t: t.RandomApply([t.ColorJitter(0.5, saturation=0.5)]),
    lambda t: t.RandomSolarize(99),
]
TAILS = [
    lambda: [transforms.ToTensor()],
    lambda: [transforms.ToTensor(), transforms.Normalize(0.5, 0.25)],
    lambda: [transforms.PILToTensor()],
    lambda: [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)],
]


def generate(seed):
    choose = random.Random(seed)
    statements = choose.choices(STATEMENTS, k=choose.randint(1, 5))
    body = [
        "self.log = []",
        "x = self.images[i % 4]" + choose.choice(["", ".copy()"]),
        "self.look(self.plain(x))",
        *statements,
        "self.look(x), self.look(self.last(x))",
        "return '\\n'.join(self.log)",
    ]
    shapes = [(9, 12, 3), (6, 7, 3), (8, 6), choose.choice([(1, 5, 3), (6, 6, 3), (7, 1)])]
    images = [Image.fromarray(noise(*shape, seed=seed)) for shape in shapes]
    names = {"Image": Image, "functional": functional, "transforms": transforms}
    dataset = define("\n".join(body), MEMBERS, names=names, images=images)
    dataset.flip = transforms.RandomHorizontalFlip(0.4)
    dataset.plain = transforms.Compose(TAILS[1]())

    def compose(tail):
        library = choose.choice([transforms, v2])
        steps = [stage(library) for stage in choose.choices(STAGES, k=choose.randint(1, 3))]
        others = [dataset.flip, *(getattr(dataset, name) for name in EFFECTS)]
        for other in choose.choices(others, k=choose.choice([0, 0, 1, 2])):
            steps.insert(choose.randint(0, len(steps)), other)
        return library.Compose(steps + tail)

    dataset.first = compose([])
    dataset.second = compose([])
    dataset.last = compose(choose.choice(TAILS)())
    return dataset


def check(seed, workers):
    def arguments():
        return dict(dataset=generate(seed), batch_size=2, sampler=range(6), num_workers=workers)

    assert_parity(arguments, stops=[None], level="partial", compiled=True)
