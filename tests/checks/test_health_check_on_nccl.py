"""The health check on real or emulated GPUs. One GPU is enough."""

import pytest
from support import EXAMPLE

pytestmark = pytest.mark.gpu


@pytest.mark.compiler
def test_the_example_trains_behind_an_nccl_health_check(gpus):
    launch = gpus.run(2, EXAMPLE).ends(0)
    assert (launch.report["health"]["backend"], launch.report["warnings"]) == ("nccl", [])
    assert launch.report["nodes"][0]["transports"]
    first, *_, last = (float(line.split()[-1]) for line in launch.out.splitlines() if " loss " in line)
    assert last < first / 4


def test_a_probe_measures_and_names_the_libraries(gpus):
    report = gpus.run(2, command="probe").ends(0).report
    assert [each["size_bytes"] for each in report["health"]["speeds"]][:2] == [8, 1 << 20]
    assert report["nodes"][0]["busbw"] > 0
    loaded = report["nodes"][0]["libraries"]
    assert "librccl" in loaded or ("libcuda" in loaded and report["nodes"][0]["driver"])


def test_a_wedged_health_check_ends_at_its_deadline(work, gpus):
    work.sabotage("RANK == 1", "time.sleep(999)")
    launch = gpus.run(2, "--health-timeout=2", work.script('note("ran")')).ends(69)
    assert (launch.fault["ranks"], work.notes("ran")) == ([1], {})
    work.await_no_process()


def test_the_users_debug_files_and_recorder_size_are_the_scripts_alone(work, gpus):
    script = work.script("""
        time.sleep(1.5)  # the watch has looked by now
        note("before", [open("nccl.log").read(), os.path.exists("topology.xml")])
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "7")
        import torch, torch.distributed as dist
        from forgelaunch.worker import private
        dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
        for _ in range(20):
            dist.all_reduce(torch.ones(1, device="cuda"))
        dumps = private.recorder_dumps(private.BUILT_IN_BACKENDS, entries=True)
        note("kept", sum(len(dump.get("entries", [])) for dump in dumps))
        dist.destroy_process_group()
    """)
    work.write("nccl.log", "from an earlier run")
    files = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": "nccl.log", "NCCL_TOPO_DUMP_FILE": "topology.xml"}
    launch = gpus.run(1, script, env=files).ends(0)
    assert (work.notes("before"), work.notes("kept")) == ({0: ["from an earlier run", False]}, {0: 7})
    assert "NCCL INFO" in (work.path / "nccl.log").read_text()
    assert "NCCL INFO" not in launch.out + launch.err
