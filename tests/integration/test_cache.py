"""`cache=` on datasets that call OpenCV, SciPy, soundfile and a fast tokenizer."""

import numpy as np
import pytest

import stoker
from tests.helpers import assert_parity
from tests.integration.test_text import TEXTS, new_tokenizer
from tests.planning.programs.notebook import SIZE, WORKERS, define

cv2 = pytest.importorskip("cv2")
signal = pytest.importorskip("scipy.signal")
soundfile = pytest.importorskip("soundfile")
pytestmark = [
    pytest.mark.usefixtures("everything_pays"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


def more_tokens(dataset):
    dataset.tokenizer.add_tokens(["w1 w2", "3 w"])
    dataset.tokenizer.padding_side = "left"


#: What makes `x`, and a change to the dataset that alters it.
CASES = {
    "OpenCV": (
        "x = cv2.resize(cv2.imread(f'{self.root}/{i % 2}.png')[..., ::-1], (self.size, 30))",
        lambda dataset: cv2.imwrite(f"{dataset.root}/1.png", np.ones((9, 9, 3), np.uint8)),
    ),
    "audio": (
        "wave, rate = soundfile.read(f'{self.root}/0.flac')\n"
        "x = signal.resample_poly(wave, self.size, 40)",
        lambda dataset: setattr(dataset, "size", 10),
    ),
    "tokenizer": (
        "x = self.tokenizer(self.texts[i], padding='max_length', max_length=40, "
        "return_tensors='np')['input_ids']",
        more_tokens,
    ),
}


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("name", CASES)
def test_a_librarys_work_is_kept_until_something_changes(tmp_path, name, workers):
    body, change = CASES[name]
    sizes = []

    def arguments():
        noise = np.random.default_rng(0).random((40, 50, 3))
        for number in range(2):
            cv2.imwrite(f"{tmp_path}/{number}.png", (noise * 255).astype(np.uint8) + number)
        soundfile.write(tmp_path / "0.flac", noise.ravel(), 8000)
        names = {"cv2": cv2, "signal": signal, "soundfile": soundfile}
        fields = dict(root=str(tmp_path), size=20, texts=TEXTS, tokenizer=new_tokenizer())
        dataset = define(f"{body}\nreturn x + np.random.randint(9)", names=names, **fields)
        return dict(dataset=dataset, batch_size=12, num_workers=workers)

    def between(loader, epoch, step):
        if (epoch, step) == (1, 2):
            if isinstance(loader, stoker.DataLoader):
                assert (loader.stats().cache_hits, loader.stats().cache_misses) == (SIZE, 0)
                sizes.append(loader.explain()._cache_bytes)
            change(loader.dataset)

    assert_parity(arguments, (None,) * 4, between, cache="8MB")
    assert sizes[0] > SIZE * (320 if name == "tokenizer" else 1800)
