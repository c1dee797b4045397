"""What is picked out of the workers' output as it streams past."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgelaunch.diagnosis import signatures
from forgelaunch.node.scanning import HealthCheckLog, NcclErrors, Tail

TIMEOUT = (
    b"[rank0]:[E1225 20:20:09.503657157 ProcessGroupNCCL.cpp:741] [PG GUID 0(default_pg) Rank 0] Watchdog caught "
    b"collective operation timeout: WorkNCCL(SeqNum=4, OpType=ALLREDUCE, Timeout(ms)=9000) ran for 9088 milliseconds\n"
)
TIMEOUT_FROM_2_15 = (
    b"[rank0]:[E1225 20:41:26.35 WorkNCCL.cpp:379] [TC][rank=0][name=0] Operation timed out after 9907 ms\n"
)
REMOTE = (
    b"[rank0]:[E1225 20:42:01.32 ProcessGroupNCCL.cpp:657] [Rank 0] Collective WorkNCCL(SeqNum=2) raised the following "
    b"async exception: NCCL error: remote process exited or there was a network error, NCCL version 2.30.7\n"
    b"ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.\n"
    b"Last error:\nsocketProgress: Connection closed by remote peer 10.0.0.2<52129>\n"
    b"Exception raised from checkForNCCLErrorsInternal\nframe #0: c10::Error\n"
)
DUMP = (
    b"Fatal Python error: Aborted\n\n" + b'Thread 0x1 (most recent call first):\n  File "a.py", line 1 in f\n\n' * 9000
)


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@given(st.sampled_from([TIMEOUT, TIMEOUT_FROM_2_15]), st.integers(1, 300))
def test_the_watchdogs_line_is_found_however_the_stream_is_cut(line, size):
    errors = NcclErrors()
    news = [errors.feed(2, piece) for piece in pieces(b"step 1\n" + line + b"step 2\n", size)]
    assert (news.count(True), errors.text(), errors.from_watchdog) == (1, line.decode().strip(), True)
    assert signatures.find(errors.text()).role == "timeout"


def test_an_error_comes_with_nccls_last_error_and_without_the_stack():
    errors = NcclErrors()
    errors.feed(2, REMOTE)
    assert signatures.headline(errors.text()) == "socketProgress: Connection closed by remote peer 10.0.0.2<52129>"
    assert "frame #0" not in errors.text()


def test_a_flood_of_warnings_is_bounded_and_leaves_room_for_the_watchdog():
    errors = NcclErrors()
    errors.feed(1, b"n1:1:1 [0] net.cc:1 NCCL WARN something\n" * 5000)
    assert (len(errors.text()) < 1000, errors.from_watchdog) == (True, False)
    assert errors.feed(2, TIMEOUT)
    assert errors.from_watchdog


@pytest.mark.parametrize("size", [7, 4096, 65536])
def test_a_dump_of_many_threads_does_not_push_out_what_came_before_it(size):
    tail = Tail()
    for piece in pieces(b"what(): the real cause\n" + DUMP[:100_000], size):
        tail.feed(piece)
    assert "the real cause\nFatal Python error: Aborted" in tail.last_words(100)


@pytest.mark.parametrize(
    ("routes", "transports"),
    [
        ([], ("NET/IB",)),
        (["0[0] -> 1[1] via P2P/CUMEM", "0[0] -> 8[0] [send] via NET/IB/0/GDRDMA"], ("NET/IB/GDRDMA", "P2P")),
        (["0[0] -> 1[1] via SHM/direct/direct"], ("SHM",)),
        (["0[0] -> 8[0] [receive] via NET/AWS Libfabric/3"], ("NET/AWS Libfabric",)),
    ],
)
def test_the_transports_are_read_from_the_health_checks_log(routes, transports):
    log, lines = HealthCheckLog(), ["Using network IB", *(f"Channel 00/0 : {route}" for route in routes)]
    assert not log.feed("".join(f"n1:1:1 [0] NCCL INFO {line}\n" for line in lines).encode())
    assert log.transports() == transports
