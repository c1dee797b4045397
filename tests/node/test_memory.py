"""Memory that grows steadily is warned of, and memory that levels off or swings is not."""

import json
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgelaunch.diagnosis import memory
from forgelaunch.diagnosis.memory import Growth, Series
from forgelaunch.protocol.evidence import Room

MIB = 1 << 20
# Each leaks about 2 MiB a second, or fills a cache for as long as it is given.
LEAKS = """
    import itertools, torch
    class Cached(torch.utils.data.IterableDataset):
        def __iter__(self):
            for _ in itertools.count():
                grow()
                yield 0
    kept, began = [], time.monotonic()
    def grow():
        time.sleep(0.5)
        while len(kept) < 2 * min(time.monotonic() - began, float(sys.argv[2])):
            kept.append(b"x" * (1 << 20))
    note("pid", os.getpid())
    batches = iter(torch.utils.data.DataLoader(Cached(), num_workers=1)) if RANK and sys.argv[1] == "loader" else None
    while not os.path.exists("go"):
        next(batches) if batches is not None else grow() if RANK else time.sleep(0.5)
"""


def first_seen_at(size_at, seconds=2000):
    series = Series()
    for now in range(seconds):
        series.add(now, int(size_at(now) * MIB))
        if now % 5 == 0 and series.rate():
            return now
    return None


@given(st.floats(0.3, 100), st.integers(0, 1000))
def test_a_steady_leak_is_seen_within_three_minutes_whatever_each_step_takes_and_frees(rate, seed):
    noise = random.Random(seed)
    assert first_seen_at(lambda now: 500 * (now > 3) + rate * now + 300 * (now % 3 == noise.randrange(3)), 171)


def test_a_leak_in_jumps_is_seen_later():
    assert 180 < first_seen_at(lambda now: 100 * (now // 70)) < 1000


@pytest.mark.parametrize(
    "size_at",
    [
        lambda now: 10 * min(now, 130),
        lambda now: 5000 * (1 - math.exp(-now / 200)),
        lambda now: 10 * (now % 100),
        lambda now: 1000 * (now > 80),
        lambda now: now / 1000,
    ],
    ids=["a cache", "a cache that slows", "epochs", "one jump", "a trickle"],
)
def test_what_levels_off_is_no_growth(size_at):
    assert first_seen_at(size_at) is None


def test_only_what_runs_out_within_a_day_is_warned_of_and_ranks_add_up():
    room, growths = Room(90_000 * MIB, "the host's 100 GiB"), [Growth("rank", rank, (7,), MIB) for rank in (0, 1)]
    assert memory.warning("node01", growths[:1], room) is None
    assert "120 MiB a minute" in memory.warning("node01", growths, room).summary


def test_shared_memory_is_counted_once_and_names_who_maps_it():
    growths = [Growth("shm", None, (), MIB), Growth("mapped", 3, (77,), MIB)]
    warning = memory.warning("node01", growths, Room(600 * MIB, "its size of 1 GiB"))
    assert warning.ranks == (3,)
    assert all(words in warning.summary for words in ("/dev/shm", "60 MiB a minute", "process 77", "10 min"))


def test_a_leaking_rank_or_loader_is_named_and_a_cache_is_not(work):
    script = work.script(LEAKS)
    cache = work.run(2, script, "rank", "60")
    leaks = {"DataLoader": work.run(2, script, "loader", "inf"), "memory of rank 1": work.run(2, script, "rank", "inf")}
    for launch in leaks.values():
        launch.sees("At that rate")
    work.write("go", "")
    for words, launch in leaks.items():
        (warning,) = (each for each in launch.ends(0).report["warnings"] if each["kind"] == "memory-growth")
        assert (warning["ranks"], words in warning["summary"]) == ([1], True)
    assert "memory-growth" not in json.dumps(cache.ends(0).report)
    peaks = [each["peak_memory_bytes"] for each in cache.report["performance"]["ranks"]]
    assert peaks[1] - peaks[0] > 50 * MIB


def test_the_verdict_on_a_killed_rank_shows_what_its_memory_did(work):
    body = """
        kept = []
        for _ in range(40):
            kept.append(b"x" * (5 << 20))
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert "Its memory grew from" in work.run(1, work.script(body)).ends(137).err


@pytest.mark.emulated
def test_a_gpu_that_fills_up_is_named(work, emulated):
    body = """
        began = time.monotonic()
        while not os.path.exists("go"):
            with open(f"nvml.{RANK}", "w") as file:
                print(f"gpu=1 used-mib={50 * (time.monotonic() - began):.0f}", file=file)
            os.rename(file.name, "nvml")
            time.sleep(1)
    """
    launch = emulated.run(2, work.script(body), env={"FAKEGPU_NVML": str(work.path / "nvml")})
    launch.sees("The memory of the GPU of rank 1")
    work.write("go", "")
    assert [each["ranks"] for each in launch.ends(0).report["warnings"] if each["kind"] == "memory-growth"] == [[1]]
