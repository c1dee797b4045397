"""Splitting a data set between ranks."""

import operator


def get_shard_range(dataset_size: int, rank: int, world_size: int) -> tuple[int, int]:
    """The first and last index of `rank`'s shard, inclusive.

    All shards have one length, so that all ranks take the same number of steps: a rank that would be
    one short also takes the item before its own. An empty data set gives (0, -1).
    """
    try:
        dataset_size, rank, world_size = map(operator.index, (dataset_size, rank, world_size))
    except TypeError:
        raise ValueError("dataset_size, rank and world_size must be whole numbers") from None
    if dataset_size < 0 or not 0 <= rank < world_size:
        raise ValueError(f"need dataset_size >= 0 and 0 <= rank < world_size; got {dataset_size}, {rank}, {world_size}")
    each, extra = divmod(dataset_size, world_size)
    last = (rank + 1) * each + min(rank + 1, extra) - 1
    return last + 1 - each - bool(extra), last
