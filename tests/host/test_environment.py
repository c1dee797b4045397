import pytest

from forgelaunch.host import devices, environment, inventory
from forgelaunch.protocol.fault import Faulted
from forgelaunch.protocol.local import Entry
from forgelaunch.protocol.orders import NodeConfig
from forgelaunch.settings.schema import Origin

SCRIPT = Entry("script", "train.py")


@pytest.fixture
def build(tmp_path):
    def built(own=(), conf="", **job):
        (tmp_path / "nccl.conf").write_text(conf)
        base = {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf"), "CUDA_VISIBLE_DEVICES": ""}
        return environment.build(NodeConfig(host="a", folder="/", python="python", entry=None, **job), base | dict(own))

    return built


def said(built):
    return " ".join(each.summary for each in built.warnings)


def test_the_interface_comes_from_the_flag_the_variable_the_settings_then_nccl_conf(build):
    conf, variable = (
        "#NCCL_SOCKET_IFNAME=no\nNCCL_SOCKET_IFNAME==conf\nNCCL_SOCKET_IFNAME=later",
        {"NCCL_SOCKET_IFNAME": "variable"},
    )
    flag = {"interface": "flag", "origins": {"interface": Origin("--interface")}}
    file = {"interface": "file", "origins": {"interface": Origin("/forgelaunch.toml", is_file=True)}}
    layers = [build(variable, conf, **flag), build(variable, conf, **file), build({}, conf, **file), build({}, conf)]
    assert [each.request.value for each in layers] == ["flag", "variable", "file", "=conf"]
    assert ["overrides" in said(each) for each in layers] == [True, False, True, False]
    assert build({"NCCL_SOCKET_IFNAME": "e"}).request is None


def test_nothing_is_overridden_silently(build):
    built = build({"A": "mine"}, "NCCL_ALGO=Ring", variables={"A": "new", "NCCL_ALGO": "Tree"})
    assert (built.variables["A"], built.variables["NCCL_ALGO"]) == ("new", "Tree")
    assert "overrides mine from the environment" in said(built)
    assert "overrides Ring from nccl.conf" in said(built)
    exports = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}
    assert build({"GLOO_SOCKET_IFNAME": "eth0"}).with_network(exports) == {"NCCL_SOCKET_IFNAME": "=lo"}


def test_async_error_handling(build):
    assert (build().variables["TORCH_NCCL_ASYNC_ERROR_HANDLING"], said(build())) == ("1", "")
    off = build({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"})
    assert (off.variables["TORCH_NCCL_ASYNC_ERROR_HANDLING"], "will hang" in said(off)) == ("0", True)
    assert "deprecated" in said(build({"NCCL_ASYNC_ERROR_HANDLING": "0"}))


def test_the_library_path_is_only_ever_extended(build):
    built = build(
        {"LD_LIBRARY_PATH": "/host:"}, forwarded={"LD_LIBRARY_PATH": ":/sent"}, variables={"LD_LIBRARY_PATH": "/flag"}
    )
    assert built.variables["LD_LIBRARY_PATH"] == "/flag:/sent:/host"
    assert "LD_LIBRARY_PATH" not in build({"LD_LIBRARY_PATH": ":"}).variables


def test_the_flight_recorder_is_named_as_each_version_knows_it():
    assert "TORCH_NCCL_TRACE_BUFFER_SIZE" in environment.flight_recorder({}, "/run", "2.6.0+cu124")
    assert "TORCH_FR_BUFFER_SIZE" in environment.flight_recorder({}, "/run", "2.13.0")
    assert "TORCH_FR_BUFFER_SIZE" not in environment.flight_recorder(
        {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}, "/run", "2.13.0"
    )


@pytest.mark.parametrize(
    ("environ", "count"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,3, 7"}, 3),
        ({"CUDA_VISIBLE_DEVICES": "GPU-ab,MIG-GPU-cd/1/0"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "0,-1,2"}, 1),
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, 0),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "0,1"}, 2),
        ({"SLURM_GPUS_ON_NODE": "4"}, 4),
    ],
)
def test_device_lists_are_opaque(environ, count):
    assert len(devices.listing(environ).entries) == count


def test_slots_are_positions_in_the_hosts_own_list(build):
    own = {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c"}
    assert build(own, devices=(0, 2)).variables["CUDA_VISIBLE_DEVICES"] == "GPU-a,GPU-c"
    assert build(own, skipped_devices=(0,)).gpus.entries == ("GPU-b", "GPU-c")
    with pytest.raises(Faulted):
        build(own, devices=(3,))


def settled(listed, seen, entry=SCRIPT, **job):
    config = NodeConfig(host="a", folder="/", python="python", entry=entry, **job)
    share = devices.settle(config, devices.listing({"CUDA_VISIBLE_DEVICES": listed}), {"gpu": seen}, {})
    return share.workers, share.backend, share.suspicion.summary if share.suspicion else ""


def test_one_worker_for_each_gpu_that_torch_sees():
    assert settled("0,1", 2) == (2, "nccl", "")
    assert settled("", 0) == (1, "gloo", "")
    assert settled("0,1", 0, backend="gloo") == (2, "gloo", "")


@pytest.mark.parametrize(
    ("seen", "workers", "share", "words"),
    [
        (1, None, (1, "nccl"), "torch sees 1"),
        (1, "2", (2, "gloo"), "torch sees 1"),
        (0, None, (2, "gloo"), "torch sees none"),
        (0, "3", (3, "gloo"), "torch sees none"),
        (2, "3", (3, "gloo"), "asked for 3 workers"),
    ],
)
def test_too_few_gpus_are_a_suspicion_in_a_run_and_a_fault_in_a_probe(seen, workers, share, words):
    *found, suspicion = settled("0,1", seen, workers=workers)
    assert (tuple(found), words in suspicion) == (share, True)
    with pytest.raises(Faulted, match=words):
        settled("0,1", seen, entry=None, workers=workers)


@pytest.mark.parametrize("job", [{"backend": "nccl"}, {"workers": "gpu"}])
def test_a_run_that_is_told_to_use_gpus_needs_one(job):
    with pytest.raises(Faulted, match="torch sees none"):
        settled("0,1", 0, **job)


def test_on_rocm_slots_are_chosen_in_the_variable_that_torch_reads(build):
    own = {"ROCR_VISIBLE_DEVICES": "4,5", "CUDA_VISIBLE_DEVICES": "0,1"}
    assert build(own, devices=(1,)).variables["HIP_VISIBLE_DEVICES"] == "1"


def test_cuda_may_show_only_one_of_several_mig_devices():
    assert settled("MIG-a,MIG-b", 1) == (1, "nccl", "")


def test_infiniband_ports_are_read(build, tmp_path):
    for port, state in (("mlx5_0/ports/1", "4: ACTIVE"), ("mlx5_1/ports/1", "1: DOWN")):
        (tmp_path / "class/infiniband" / port).mkdir(parents=True)
        (tmp_path / "class/infiniband" / port / "state").write_text(state + "\n")
    assert inventory.machine(build(), tmp_path).infiniband == {"mlx5_0:1": "ACTIVE", "mlx5_1:1": "DOWN"}
