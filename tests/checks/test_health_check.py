"""The health check, with real workers that are wedged, stopped, killed or wrong."""

import pytest

QUICK = ["--health-timeout=3"]


@pytest.mark.parametrize(
    ("function", "action", "flags", "words"),
    [
        pytest.param(
            "all_reduce", "time.sleep(999)", [], "never entered the health check's all-reduce", marks=pytest.mark.core
        ),
        ("all_reduce", "os.kill(os.getpid(), signal.SIGSTOP)", [], "was stopped"),
        ("all_reduce", "os.kill(os.getpid(), signal.SIGKILL)", [], "killed by SIGKILL"),
        ("all_reduce", "args[0].add_(1)", [], "wrong sum even alone"),
        ("all_reduce", "work = real(*args, **options); work.wait(); args[0][-1] += 1; return work", [], "wrong result"),
        ("all_reduce", "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')", [], "memory is faulty"),
        ("PrefixStore", "time.sleep(999)", ["--init-timeout=5"], "never checked in"),
        ("init_process_group", "time.sleep(999)", ["--init-timeout=5"], "even alone"),
    ],
)
def test_a_bad_rank_is_named_and_the_script_never_starts(work, function, action, flags, words):
    work.sabotage("RANK == 1", action, function)
    launch = work.run(3, *QUICK, *flags, work.script('note("ran")')).ends(69)
    assert (launch.report["status"], launch.fault["ranks"]) == ("unhealthy", [1])
    assert words in launch.err
    assert (work.notes("ran"), work.processes()) == ({}, [])


def test_the_death_of_the_template_during_the_health_check_costs_a_warning(work):
    kill = "os.mknod('struck'); os.kill(os.getppid(), signal.SIGKILL)"
    work.sabotage("RANK == 1 and not os.path.exists('struck')", kill)
    launch = work.run(2, work.script('import torch\nnote("ran")')).ends(0)
    assert [each["kind"] for each in launch.report["warnings"]] == ["template"]
    assert (len(work.notes("ran")), work.processes()) == (2, [])


def test_a_template_that_dies_just_after_it_has_forked_torchrun_leaves_no_second_one(work):
    work.customize("""
        import os, signal, sys
        def die():
            if type(sys._getframe(1).f_locals.get("order")).__name__ == "ForkTorchrun" and not os.path.exists("struck"):
                os.mknod("struck")
                os.kill(os.getpid(), signal.SIGKILL)
        os.register_at_fork(after_in_parent=die)
    """)
    launch = work.run(2, work.script('import torch\nnote("ran")')).ends(0)
    assert [each["kind"] for each in launch.report["warnings"]] == ["template"]
    assert (len(work.notes("ran")), work.processes()) == (2, [])


def test_a_rank_that_fails_only_with_others_is_found_in_pairs(work):
    work.sabotage("RANK == 2 and SIZE > 1", "args[0].add_(1)")
    launch = work.forgelaunch("probe", "--nproc-per-node=4").ends(69)
    assert launch.fault["ranks"] == [2]
    assert "with any partner" in launch.fault["summary"]


def test_with_two_ranks_both_are_named_and_a_remedy_is_only_a_diagnosis(work):
    work.sabotage("RANK == 1 and SIZE > 1 and 'NCCL_P2P_DISABLE' not in os.environ", "args[0].add_(1)")
    launch = work.run(2, *QUICK, work.script('note("ran")')).ends(69)
    assert launch.fault["ranks"] == [0, 1]
    assert "no telling which" in launch.fault["summary"]
    assert "It passes with NCCL_P2P_DISABLE=1" in launch.fault["fix"]
    assert work.notes("ran") == {}


def test_a_torchrun_that_dies_during_a_trial_is_named_and_no_rank_is(work):
    work.sabotage("True", "args[0].add_(RANK) if SIZE > 1 else (open('alone', 'w'), time.sleep(999))")
    launch = work.run(2, work.script(""))
    launch.until((work.path / "alone").exists)
    launch.until(lambda: work.processes("(forgelaunch rank 0)") and work.processes("torchrun (forgelaunch)"))[0].kill()
    assert launch.ends(69).blamed[::2] == ("torchrun", [])


def test_an_error_is_told_by_its_first_line(work):
    work.sabotage("True", "raise RuntimeError('CUDA error: misaligned address\\nCompile with `TORCH_USE_CUDA_DSA`')")
    summary = work.run(1, work.script("")).ends(69).fault["summary"]
    assert summary.endswith("failed the health check: RuntimeError: CUDA error: misaligned address")


def test_a_failure_that_does_not_repeat_is_a_warning_and_the_script_runs_once(work):
    work.sabotage("RANK == 1 and not os.path.exists('struck')", "os.mknod('struck'); os.kill(os.getpid(), 9)")
    launch = work.run(2, work.script("print('rank', RANK, 'gave', step())", join=True)).ends(0)
    assert [(each["kind"], each["ranks"]) for each in launch.report["warnings"]] == [("gate", [1])]
    assert launch.out.count("gave 2") == 2


@pytest.mark.parametrize("flag", ["--no-health", "--skip-check=all-reduce"])
def test_the_health_check_can_be_skipped(work, flag):
    work.sabotage("True", "time.sleep(999)")
    launch = work.run(2, flag, work.script('note("ran")')).ends(0)
    assert (launch.report["health"], len(work.notes("ran"))) == (None, 2)


@pytest.mark.core
@pytest.mark.quick
def test_a_probe_measures_as_nccl_tests_does(work):
    report = work.forgelaunch("probe", "--nproc-per-node=3", "--json").ends(0)
    assert report.out == report.report_path.read_text()
    speeds = report.report["health"]["speeds"]
    assert [each["size_bytes"] for each in speeds][:2] == [8, 1 << 20]
    for each in speeds:
        assert each["algbw"] == pytest.approx(each["size_bytes"] / each["seconds"] / 1e9)
        assert each["busbw"] == pytest.approx(each["algbw"] * 2 * 2 / 3)


@pytest.mark.fresh("template")
def test_a_probe_ends_at_its_bound_whatever_is_wedged(work):
    work.write("site/torch.py", "import time\ntime.sleep(60)\nopen('outlived', 'w')")
    launch = work.forgelaunch("probe", "--timeout=6").ends(69)
    assert "has not finished importing torch after 6 s" in launch.err
    assert not (work.path / "outlived").exists()
    work.forgelaunch("probe", "--quick").ends(0)
    assert work.processes() == []


def test_a_run_can_demand_bandwidth(work):
    script = work.script('note("ran", ATTEMPT)')
    assert work.run(2, "--min-bandwidth=100000", script).ends(69).fault["kind"] == "slow"
    assert work.notes("ran") == {}
    assert len(work.run(2, "--min-bandwidth=0.000001", script).ends(0).report["attempts"]) == 1
    assert work.notes("ran") == {0: 0, 1: 0}
