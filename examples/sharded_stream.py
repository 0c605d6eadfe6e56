"""A stream that splits its shards between the workers, so that no record comes twice."""

from collections.abc import Iterator

from stoker import DataLoader, IterableDataset, get_worker_info


class Shards(IterableDataset):
    def __init__(self, shards: list[range]) -> None:
        self.shards = shards

    def __iter__(self) -> Iterator[int]:
        info = get_worker_info()
        mine = self.shards if info is None else self.shards[info.id :: info.num_workers]
        for shard in mine:
            yield from shard


if __name__ == "__main__":
    shards = [range(start, start + 3) for start in (0, 10, 20)]
    for batch in DataLoader(Shards(shards), batch_size=2, num_workers=2):
        print(batch.tolist())
