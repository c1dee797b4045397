from dataclasses import replace

import pytest

from forgelaunch.diagnosis import failures, machines, signatures
from forgelaunch.protocol.evidence import (
    Exited,
    Machine,
    Operation,
    PrintedError,
    Progress,
    RankResult,
    ScriptEnded,
    Snapshot,
    Software,
)

IN_ALL_REDUCE = 'File "/torch/distributed/distributed_c10d.py", line 9, in all_reduce'


def raised(rank, order, error):
    leaving = ScriptEnded(rank, 1, (error,), f"Traceback\n  {IN_ALL_REDUCE}\n{error}")
    return RankResult(rank, f"n{rank}", order, leaving, Exited(rank, 1))


def test_a_root_wins_however_late_it_is_heard_of():
    results = [
        raised(0, 1, "RuntimeError: Connection closed by peer"),
        RankResult(1, "n1", 2, exited=Exited(1, -11, stopped=True), late=True),
    ]
    assert failures.blame(results, [], "").fault.ranks == (1,)


@pytest.mark.parametrize("error", ["ConnectionResetError: [Errno 104] Connection reset by peer", None])
def test_a_loaders_crash_is_named_though_the_rank_met_the_broken_pipe_first(error):
    printed = (PrintedError("ERROR: Unexpected segmentation fault encountered in worker.\0", 0.2, ""),)
    own = raised(1, 2, error) if error else RankResult(1, "n1", 2, exited=Exited(1, 1))
    fault = failures.blame(
        [raised(0, 1, "RuntimeError: Connection closed by peer"), replace(own, printed=printed)], [], ""
    ).fault
    assert (
        fault.headline == "Rank 1 on n1 lost a DataLoader worker: Unexpected segmentation fault encountered in worker."
    )
    assert "num_workers=0" in fault.fix


def test_hardware_outranks_an_earlier_error_and_its_host_can_be_left_out():
    ecc = "RuntimeError: Watchdog caught collective operation timeout: uncorrectable ECC error encountered"
    fault = failures.blame([raised(0, 1, "ValueError: nan"), raised(1, 2, ecc)], [], "").fault
    assert (fault.ranks, fault.exclude) == ((1,), ("n1",))


def test_an_nvlink_error_beside_a_crash_is_a_consequence():
    peers = raised(0, 1, "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error")
    crashed, stopped = RankResult(1, "n1", 2, exited=Exited(1, -11)), RankResult(1, "n1", 2, late=True)
    faults = [failures.blame([peers, other], [], "").fault for other in (crashed, stopped)]
    assert [(each.ranks, each.exclude) for each in faults] == [((1,), ()), ((0,), ("n0",))]


def test_when_every_rank_only_lost_a_peer_none_is_blamed():
    results = [raised(rank, rank + 1, "RuntimeError: Connection closed by peer") for rank in range(3)]
    assert failures.blame(results, [], "").fault.ranks == ()


@pytest.mark.parametrize(
    ("error", "version"),
    [
        (
            "NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.21.5\nLast error:\n",
            "2.21.5",
        ),
        (
            "RuntimeError: NCCL error in: a.cpp:1, internal error, NCCL version 2.20.5\nncclInternalError: failed.",
            "2.20.5",
        ),
        ("RuntimeError: RCCL error: (null)", "2.29.7"),
        ("RuntimeError: NCCL error", "2.29.7"),
        ("RuntimeError: basic_string::_M_construct null not valid", "2.29.7"),
    ],
)
def test_an_nccl_error_without_detail(error, version):
    summary = failures.blame([raised(3, 1, error)], [], "2.29.7").fault.summary
    assert summary.startswith("Rank 3 on n3 failed: Unknown NCCL error in all_reduce (")
    assert f"CCL version {version})" in summary


def test_an_nccl_error_with_detail_is_explained_by_that():
    error = "NCCL error in: a.cpp:1, unhandled system error, NCCL version 2.21.5\n"
    error += "Last error:\nError while creating shared memory segment"
    fault = failures.blame([raised(0, 1, error)], [], "").fault
    assert ("Unknown" in fault.summary, "/dev/shm" in fault.fix) == (False, True)


def test_every_signature_is_reachable_and_noise_is_never_blamed():
    for row in signatures.table():
        for fragment in row.match:
            assert signatures.find(f"RuntimeError: {fragment} ...") == (None if row.role == "noise" else row)
        assert row.role == "noise" or (row.cause and row.fix)
    assert signatures.explain("ValueError: something new") == ""


def test_the_odd_host_out_is_named_and_a_tie_names_both():
    def odd(*versions):
        software = {f"n{i}": Software(torch=version) for i, version in enumerate(versions)}
        return [fault.hosts for fault in machines.mismatch_warnings({}, software)]

    assert (odd("2.6", "2.6"), odd("2.6", "2.7", "2.6"), odd("2.6", "2.7")) == ([], [("n1",)], [("n0", "n1")])
    settings = {
        "a": Machine(),
        "b": Machine(),
        "c": Machine(nccl_settings={"NCCL_ALGO": "Tree", "NCCL_SOCKET_IFNAME": "x"}),
    }
    (fault,) = machines.mismatch_warnings(settings, {})
    assert fault.summary == "The hosts differ in NCCL_ALGO: Tree on c; unset on a and b."


def test_each_finding_about_a_host_has_a_fix():
    poor = Machine(
        cpus=1, shm_free_bytes=64 << 20, memlock_bytes=65536, open_files=1024, infiniband={"mlx5_0:1": "ACTIVE"}
    )
    found = list(machines.host_findings("a", poor, 8, several_hosts=True))
    assert [each.check for each in found] == ["memlock", "open-files", "shm", "cpus"]
    assert all(each.fix and not each.fatal for each in found)


@pytest.mark.parametrize(
    ("machine", "several_hosts", "checks"),
    [
        (Machine(infiniband={"mlx5_0:1": "DOWN"}), True, ["infiniband"]),
        (Machine(infiniband={"mlx5_0:1": "DOWN"}), False, []),
        (Machine(infiniband={"mlx5_0:1": "ACTIVE"}, memlock_bytes=256 << 30), True, []),
    ],
)
def test_rdma_is_warned_of_only_where_it_matters(machine, several_hosts, checks):
    assert [each.check for each in machines.host_findings("a", machine, 1, several_hosts=several_hosts)] == checks


def test_ranks_that_print_their_error_and_exit_alike_are_told_apart():
    def printed(rank, error):
        leaving = ScriptEnded(rank, 1, ("SystemExit: 1",), 'File "train.py", line 9')
        return RankResult(rank, "n", rank + 1, leaving, Exited(rank, 1, stderr=error))

    results = [printed(0, "RuntimeError: Connection closed by peer"), printed(1, "ValueError: nan")]
    assert failures.blame(results, [], "").fault.ranks == (1,)


def test_a_size_mismatch_is_not_called_a_network_fault():
    stderr = "[enforce fail at gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 268 vs 4."
    assert (
        "different sizes"
        in failures.blame([RankResult(0, "n", 1, exited=Exited(0, -6, stderr=stderr))], [], "").fault.fix
    )


WATCHDOG = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE)"


def sleeper_and_waiter():
    waiting = Progress(1, "all_reduce", True, {"0": 5}, (Operation("0", 5, "all_reduce", state="scheduled"),))
    return [Snapshot(0, "n0", "running", waiting), Snapshot(1, "n1", "running", Progress(1, "", True, {"0": 4}))]


@pytest.mark.parametrize(
    "waiter",
    [
        RankResult(0, "n0", 1, exited=Exited(0, -6, stderr="Thread 0x1\n" * 100), logged=WATCHDOG),
        RankResult(0, "n0", 1, exited=Exited(0, -11), logged=WATCHDOG),
        RankResult(0, "n0", 1, exited=Exited(0, -9, stopped=True), watchdog="aborting", abort_due=True),
        raised(0, 1, "DistBackendError: NCCL communicator was aborted on rank 0."),
        replace(raised(0, 1, "ValueError: the loss is nan"), logged=WATCHDOG, watchdog="aborting"),
    ],
)
def test_a_rank_that_timed_out_is_never_the_root_however_it_then_dies(waiter):
    sleeper = RankResult(1, "n1", 2, exited=Exited(1, -15, stopped=True), late=True)
    fault = failures.blame([waiter, sleeper], sleeper_and_waiter(), "").fault
    assert (fault.kind, fault.ranks) == ("hang", (1,))


def test_a_rank_that_only_printed_the_watchdogs_words_is_still_the_root_of_its_own_error():
    results = [replace(raised(0, 1, "ValueError: nan"), logged=WATCHDOG), RankResult(1, "n1", 0)]
    assert failures.blame(results, sleeper_and_waiter(), "").fault.ranks == (0,)


@pytest.mark.parametrize(
    ("error", "role"),
    [
        ("CUDA error: CUDA driver version is insufficient for CUDA runtime version", "root"),
        ("Error 803: system has unsupported display driver / cuda driver combination", "root"),
        ("CUDA error: no kernel image is available for execution on the device", "root"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "root"),
        ("CUDA error: out of memory", "root"),
        ("CUDA error: unspecified launch failure", "root"),
        ("CUDA error: uncorrectable NVLink error detected during the execution", "hardware"),
        ("Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 401", "root"),
        ("MNNVL (cliqueSize 8) is available but not working on this system. Check the IMEX configuration", "root"),
        ("Call to ibv_create_cq failed with error Cannot allocate memory", "root"),
        ("ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress", "timeout"),
    ],
)
def test_errors_of_cuda_and_nccl_are_known(error, role):
    assert signatures.find(error).role == role
