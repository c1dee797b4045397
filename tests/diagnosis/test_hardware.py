"""Which changes in the hardware are events, and which events explain a failure."""

from dataclasses import replace

import pytest

from forgelaunch.diagnosis import hardware
from forgelaunch.host.hardware_reader import infiniband_errors
from forgelaunch.protocol.evidence import Gpu, HardwareEvent, HardwareReading, Xid

WORN = HardwareReading((Gpu(0, ecc_errors=2),), infiniband={"mlx5_0:1/link_downed": 3, "mlx5_0:1/symbol_error": 9})


@pytest.mark.parametrize(
    ("after", "damaging"),
    [
        (WORN, []),
        (HardwareReading((Gpu(0),), infiniband={"mlx5_0:1/link_downed": 0, "mlx5_1:1/link_downed": 7}), []),
        (HardwareReading((Gpu(0, ecc_errors=3),)), [True]),
        (HardwareReading((Gpu(0, unreachable="GPU is lost"),)), [True]),
        (HardwareReading((Gpu(0, remap_pending=True, throttled=("temperature",)),)), [False, False]),
        (HardwareReading(infiniband={"mlx5_0:1/link_downed": 4, "mlx5_0:1/symbol_error": 10}), [True, False]),
        (HardwareReading(xids=tuple(Xid(0, each) for each in (79, 48, 13, 31, 45, 9999))), [True, True, *[False] * 3]),
    ],
)
def test_only_what_is_new_is_an_event(after, damaging):
    assert [event.is_damaging for event in hardware.changes(WORN, after)] == damaging


def test_only_damage_at_the_time_of_a_failure_is_blamed():
    events = {
        "earlier": [HardwareEvent("ecc", "an error", is_damaging=True, age_s=600)],
        "hot": [HardwareEvent("throttle", "begun to throttle")],
        "broken": [HardwareEvent("xid", "reported Xid 79", is_damaging=True, age_s=2)],
    }
    assert [(each.hosts, each.exclude) for each in hardware.blame(events, 12, [])] == [(("broken",), ("broken",))]


@pytest.mark.parametrize(("number", "before", "after"), [(94, 0, 0), (145, 0, 0), (74, 1, 0), (48, 1, 1), (109, 1, 1)])
def test_what_a_dying_rank_does_to_its_peers_is_a_consequence(number, before, after):
    (event,) = hardware.changes(HardwareReading(), HardwareReading(xids=(Xid(0, number),)))
    blamed = [len(hardware.blame({"a": [replace(event, age_s=age_s)]}, 12, [], failed_s=2)) for age_s in (3, 1)]
    assert blamed == [before, after]


def test_a_ports_counters_are_read_where_they_are_numbers(tmp_path):
    counters = tmp_path / "class/infiniband/mlx5_0/ports/1/counters"
    counters.mkdir(parents=True)
    (counters / "link_downed").write_text("3\n")
    (counters / "symbol_error").write_text("N/A (no PMA)\n")
    assert infiniband_errors(tmp_path) == {"mlx5_0:1/link_downed": 3}
