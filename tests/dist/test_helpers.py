import builtins
import math
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st


@pytest.fixture(scope="module")
def dist():
    """Imported here, so that not every process of pytest's has to import torch."""
    from forgelaunch import dist

    return dist


def test_21_items_over_8_ranks(dist):
    expected = [(0, 2), (3, 5), (6, 8), (9, 11), (12, 14), (14, 16), (16, 18), (18, 20)]
    assert [dist.get_shard_range(21, rank, 8) for rank in range(8)] == expected


@given(st.integers(0, 300), st.integers(1, 40))
def test_shards_cover_the_data_and_have_one_length(dist, size, world):
    shards = [
        range(first, last + 1) for first, last in (dist.get_shard_range(size, rank, world) for rank in range(world))
    ]
    assert {index for shard in shards for index in shard} == set(range(size))
    assert {len(shard) for shard in shards} == {math.ceil(size / world)}


@pytest.mark.parametrize("arguments", [(-1, 0, 1), (5, 2, 2), (5, -1, 2), (5, 0, 0), (5.0, 0, 1), ("5", 0, 1)])
def test_bad_shard_arguments(dist, arguments):
    with pytest.raises(ValueError):
        dist.get_shard_range(*arguments)


@pytest.mark.parametrize(("rank", "shown"), [("0", "a\n"), ("1", "")])
def test_print_is_silenced_on_other_ranks_until_restored(dist, monkeypatch, capsys, rank, shown):
    monkeypatch.setenv("RANK", rank)
    original = builtins.print
    with dist.suppress_output():
        dist.suppress_output()
        print("a")
        print("b", force=True)
        dist.force_print("c", 1, sep="-")
    assert builtins.print is original
    assert capsys.readouterr().out == f"{shown}b\n[rank {rank}] c-1\n"


def test_without_a_process_group_everything_is_local(dist):
    assert dist.check_nccl_health() is True
    assert dist.barrier_with_timeout(1, "alone") is None
    assert (dist.broadcast_float(0.1, 0), dist.broadcast_object({"a": 1}, 0)) == (0.1, {"a": 1})
    flag = dist.PreemptionFlag([signal.SIGUSR2])
    assert not flag.should_stop()
    signal.raise_signal(signal.SIGUSR2)
    assert flag.should_stop()
    flag.close()
    with pytest.raises(ValueError):
        dist.check_nccl_health(timeout_sec=0)
