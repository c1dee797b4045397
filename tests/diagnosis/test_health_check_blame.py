"""The verdict on a health check, its deadlines, and the judging of GPUs and of speeds."""

import pytest

from forgelaunch.checks.trials import Deadlines, Patience
from forgelaunch.diagnosis import all_reduce, machines
from forgelaunch.protocol.evidence import Gpu, HealthCheckStep, Machine, Nvml, Software
from forgelaunch.settings.schema import CHECKS, Settings

HOSTS = {0: "a", 1: "b", 2: "c"}


def blamed(backend, *steps):
    steps = {rank: HealthCheckStep("g", rank, **step) for rank, step in enumerate(steps)}
    return [fault.ranks for fault in all_reduce.blame(steps, HOSTS, backend, "2.30.7", 9)]


@pytest.mark.parametrize(
    ("behind", "backend", "ranks"),
    [("arrived", "nccl", [(1,)]), ("formed", "gloo", [(1,)]), ("formed", "nccl", []), ("device-ready", "nccl", [])],
)
def test_being_behind_is_blamed_only_at_a_stage_that_needs_no_peer(behind, backend, ranks):
    assert blamed(backend, {"stage": "entered"}, {"stage": behind}, {"stage": "entered"}) == ranks


@pytest.mark.parametrize(
    "line",
    [
        "NCCL WARN NET/IB: Got completion from peer 10.0.0.2<1> with status=IBV_WC_RETRY_EXC_ERR(12)",
        "NCCL WARN Call to ibv_modify_qp failed with 110 Connection timed out",
        "NCCL WARN ncclOsSocketStartConnect: connect to 10.0.0.2<1> failed : No route to host",
    ],
)
@pytest.mark.parametrize("problem", ["error", "died"])
def test_a_network_error_is_left_to_isolation_since_a_bad_hosts_neighbours_get_it_too(line, problem):
    failed = {"stage": "formed", "problem": problem, "detail": line}
    assert blamed("nccl", failed, {"stage": "formed"}, {"stage": "entered"}) == []


def test_each_stage_of_a_55_second_set_up_fits_the_default_deadlines():
    full = Deadlines(Settings(), "nccl", 8).full
    assert min(full["device-ready"], full["formed"], full["connected"]) > 55
    assert full["verified"] == Settings.health_timeout


def test_a_trial_is_hurried_only_by_what_a_like_health_check_has_taken():
    deadlines = Deadlines(Settings(), "nccl", 8)
    deadlines.record("formed", 0, 0.1)
    deadlines.record("formed", 1, 55)
    assert [deadlines.allowed("formed", span, Patience.MEASURED) for span in (0, 1, 2)] == [25, 165, 180]
    assert deadlines.allowed("formed", 0, Patience.FULL) == 180


def test_sockets_are_warned_of_only_beside_a_working_rdma_port():
    machines = {"up": Machine(infiniband={"mlx5_0:1": "ACTIVE"}), "down": Machine(infiniband={"mlx5_0:1": "DOWN"})}
    machines["fine"] = machines["up"]
    used = {"up": ("NET/Socket", "P2P"), "down": ("NET/Socket",), "fine": ("NET/IB/GDRDMA",)}
    assert [each.hosts for each in all_reduce.socket_fallbacks(used, machines)] == [("up",)]


def findings(**hosts):
    found = list(machines.gpu_findings({host: Software(nvml=Nvml(gpus=tuple(each))) for host, each in hosts.items()}))
    assert all(each.check in CHECKS and each.fix for each in found)
    return [(each.host, each.check, each.fatal) for each in found]


@pytest.mark.parametrize(
    ("condition", "check", "fatal"),
    [
        ({"unreachable": "it has fallen off the bus"}, "gpu-handle", True),
        ({"recovery_action": 1}, "gpu-recovery", True),
        ({"remap_failed": True}, "row-remap", True),
        ({"remap_pending": True}, "row-remap", False),
        ({"ecc_errors": 2}, "ecc", False),
        ({"fabric_ready": False}, "fabric", False),
    ],
)
def test_only_what_the_driver_calls_unusable_is_a_fault(condition, check, fatal):
    assert findings(a=[Gpu(0), Gpu(1, **condition)]) == [("a", check, fatal)]


def test_links_are_compared_with_peers_of_the_same_model():
    def gpu(nvlinks=18, width=16, model="H100"):
        return Gpu(0, model=model, nvlinks=nvlinks, pcie_width=width)

    assert findings(a=[gpu(), gpu(nvlinks=12)], b=[gpu(width=8)]) == [("a", "nvlink", False), ("b", "pcie", False)]
    assert findings(a=[gpu(0, 8), gpu(0, 8)]) == findings(a=[gpu(), gpu(None, 4, "T4")]) == []


def test_a_quarter_less_is_slow_on_a_fast_fabric_and_noise_on_a_slow_one():
    assert all_reduce.slow_hosts({"a": 360, "b": 355, "c": 260, "d": 330}, None) == ["c"]
    assert all_reduce.slow_hosts({"a": 1.2, "b": 1.1, "c": 0.4}, None) == []


def test_a_host_with_no_sample_does_not_pass_a_minimum():
    best = all_reduce.best_bandwidths([(("a", "b"), 9.0), (("a", "c"), 0), (("b", "c"), 0)])
    assert [[each.hosts for each in found] for found in all_reduce.blame_slow_hosts(best, 5)] == [[("c",)], []]
    assert [[each.hosts for each in found] for found in all_reduce.blame_slow_hosts(best, None)] == [[], [("c",)]]
