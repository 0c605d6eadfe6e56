"""When a worker ends, the user's objects in it are finalised as under torch."""

import json

import pytest

from tests.helpers import run_script

pytestmark = pytest.mark.parity

SOURCE = """
    import atexit, json, multiprocessing.util, os, pathlib, tempfile, weakref
    from torch.utils import data
    import stoker

    def note(folder, name, mkdir=os.mkdir):
        mkdir(f"{folder}/{name}")

    def buffered(folder, name):
        file = open(f"{folder}/{name}", "w")
        file.write(name)
        return file

    class Noting:
        def __init__(self, folder, name):
            self.folder, self.name, self.file = folder, name, None

        def use(self):
            if self.file is None:
                self.file = buffered(self.folder, f"{self.name} file")
                weakref.finalize(self, note, self.folder, f"{self.name} finalize")

        def __call__(self, samples):
            self.use()
            return samples

        def __del__(self, note=note):
            if self.file is not None:
                note(self.folder, f"{self.name} del")

    class Samples(Noting):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            global LOG
            if self.file is None:
                LOG = buffered(self.folder, "global file")
                atexit.register(note, self.folder, "atexit")
                multiprocessing.util.Finalize(None, note, [self.folder, "Finalize"], exitpriority=0)
            self.use()
            return index

    class Endless(Noting, data.IterableDataset):
        def __iter__(self):
            self.use()
            self.cycle = Noting(self.folder, "cycle")
            self.cycle.use()
            self.cycle.itself = self.cycle
            try:
                while True:
                    yield 0
            finally:
                note(self.folder, f"finally, with info {data.get_worker_info()}")

    def effects(library, kind, persistent):
        with tempfile.TemporaryDirectory() as folder:
            loader = library.DataLoader(
                kind(folder, "dataset"),
                num_workers=1,
                collate_fn=Noting(folder, "collate"),
                multiprocessing_context=os.environ["METHOD"],
                persistent_workers=persistent,
            )
            for _ in zip(range(6), loader):
                pass
            del loader
            return {p.name: p.is_dir() or p.read_text() for p in pathlib.Path(folder).iterdir()}

    if __name__ == "__main__":
        multiprocessing.set_forkserver_preload(["stoker"])
        cases = (Samples, False), (Endless, True)
        print(json.dumps([[effects(each, *case) for case in cases] for each in (data, stoker)]))
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_workers_objects_are_finalised_as_under_torch(method, tmp_path):
    theirs, ours = json.loads(run_script(tmp_path, SOURCE, METHOD=method))
    assert theirs[0]["Finalize"]
    for expected, found in zip(theirs, ours, strict=True):
        # Some releases and start methods of torch lose effects, and older ones keep the info.
        done = {name: value for name, value in expected.items() if value and "info" not in name}
        assert done.items() <= found.items()
    assert ours[0]["collate file"] == ("" if method == "fork" else "collate file")
    # A forked worker never leaves the frames of the script, which hold the dataset.
    assert ("dataset del" in ours[0]) == (method != "fork")
    assert ours[1]["finally, with info None"]
