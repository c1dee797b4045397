"""The health check, with faults that only emulated GPUs can be given."""

import re

import pytest

pytestmark = pytest.mark.emulated


@pytest.fixture
def run(work, emulated):
    def launch(ranks, fault, *flags, script='note("ran")'):
        return emulated.run(ranks, *flags, work.script(script), env={"FAKEGPU_FAULT": fault})

    return launch


def test_each_stage_has_a_deadline_of_its_own(work, run):
    slow = "slow-device=9 slow-init=9 slow-connect=6"
    launch = run(2, slow, "--device-timeout=24", "--init-timeout=22", "--health-timeout=4").ends(0)
    assert (launch.report["warnings"], len(work.notes("ran"))) == ([], 2)


def test_a_device_that_is_never_ready_is_named(run):
    launch = run(3, "slow-device=999 rank=1", "--device-timeout=10").ends(69)
    assert (launch.fault["ranks"], "never got its device ready" in launch.err) == ([1], True)


def test_no_first_call_is_timed(emulated):
    report = emulated.run(2, command="probe", env={"FAKEGPU_FAULT": "slow-connect=3"}).ends(0).report["health"]
    assert [each["size_bytes"] for each in report["speeds"]][:3] == [8, 1 << 20, 16 << 20]
    assert max(report["seconds"], *(each["seconds"] for each in report["speeds"][:3])) < 3


def test_a_health_check_that_passes_when_it_is_repeated_is_a_warning(work, run):
    launch = run(3, f"init-error rank=1 once={work.path}/struck").ends(0)
    assert [(each["kind"], each["ranks"]) for each in launch.report["warnings"]] == [("gate", [1])]
    assert (len(launch.report["attempts"]), len(work.notes("ran"))) == (1, 3)


def test_a_health_check_that_raises_gets_its_remedy(run):
    fault = run(2, "init-error rank=1 unless=NCCL_NVLS_ENABLE").ends(69).fault
    assert (fault["ranks"], "It passes with NCCL_NVLS_ENABLE=0" in fault["fix"]) == ([1], True)
    assert "NCCL WARN an injected fault" in fault["detail"]


def test_a_network_error_is_isolated_and_not_blamed_on_whoever_saw_it(work, run):
    fault = run(4, "async-error rank=2 among=2").ends(69).fault
    assert (fault["ranks"], "with any partner" in fault["summary"], work.notes("ran")) == ([2], True, {})


def test_a_probe_that_runs_out_of_time_keeps_what_it_has_found(work, emulated):
    work.sabotage(f"RANK == 1 and os.path.exists('{work.path}/struck')", "time.sleep(999)", "PrefixStore")
    fault = {"FAKEGPU_FAULT": f"call-error rank=1 once={work.path}/struck"}
    launch = emulated.run(2, "--timeout=40", command="probe", env=fault)
    launch.sees("so far: Rank 1 .*")
    assert (launch.ends(69).fault["ranks"], "NCCL WARN an injected fault" in launch.fault["detail"]) == ([1], True)


def test_the_health_check_runs_with_the_scripts_constants_and_on_its_gpus(work, emulated):
    script = work.script("""
        os.environ["NCCL_P2P_DISABLE"] = "1"
        os.environ["CUDA_VISIBLE_DEVICES"] = "2,3"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo,lo")
        note("ran", os.environ["GLOO_SOCKET_IFNAME"])
    """)
    work.write("nvml", "gpu=0 recovery=1")
    env = {
        "FAKEGPU_FAULT": "init-error unless=NCCL_P2P_DISABLE",
        "FAKEGPU_LOG": "log",
        "FAKEGPU_NVML": f"{work.path}/nvml",
    }
    assert work.forgelaunch("run", script, env=env).ends(0).report["warnings"] == []
    assert work.notes("ran") == {0: "lo,lo", 1: "lo,lo"}
    assert sorted(re.findall(r"context on GPU (\d)", (work.path / "log").read_text())) == ["2", "3"]


def test_a_health_check_that_cannot_copy_the_scripts_variables_only_warns(work, run):
    script = 'os.environ["NCCL_P2P_DISABLE"] = str(len(sys.argv)); note("ran")'
    (warning,) = run(2, "init-error unless=NCCL_P2P_DISABLE", script=script).ends(0).report["warnings"]
    assert (warning["kind"], "NCCL_P2P_DISABLE" in warning["fix"], len(work.notes("ran"))) == ("gate", True, 2)


def test_wrong_sums_are_a_fault_whatever_the_script_may_set(run):
    assert run(3, "wrong rank=1", script='os.environ["NCCL_IB_TIMEOUT"] = sys.argv[0]').ends(69).fault["ranks"] == [1]


def test_a_trial_among_some_ranks_leaves_out_the_graph_file(work, emulated):
    work.sabotage("SIZE < 3 and 'NCCL_GRAPH_FILE' in os.environ", "raise RuntimeError('no such GPU')")
    env = {"NCCL_GRAPH_FILE": "graph.xml", "FAKEGPU_FAULT": "async-error rank=2 among=2"}
    assert emulated.run(3, work.script(""), env=env).ends(69).fault["ranks"] == [2]
