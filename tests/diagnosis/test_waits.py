"""The wait-for graph, on generated meshes and on the cases that a mesh does not make."""

import graphlib
import itertools
from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from meshes import Mesh, Stall

from forgelaunch.diagnosis import hangs, waits
from forgelaunch.diagnosis.waits import Reason, WaitGraph
from forgelaunch.protocol.evidence import History, Operation, Progress, Snapshot


@st.composite
def strikes(draw, *, on_gpus=False, timing=None):
    """A mesh, a rank of it, and one of that rank's calls."""
    run_ahead = draw(st.sampled_from([1, 2, 50] if on_gpus else [0, 1, 2, 50]))
    timed = bool(run_ahead) and (draw(st.booleans()) if timing is None else timing)
    mesh = Mesh(draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.integers(1, 3)), run_ahead, timed)
    assume(mesh.size > 1)
    guilty = draw(st.integers(0, mesh.size - 1))
    return mesh, guilty, draw(st.integers(0, len(mesh.program(guilty)) - 1))


def named(stall):
    return set(hangs.blame(stall.snapshots(), 9).ranks)


def has_cycle(edges):
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError:
        return True
    return False


def could_alone_be_guilty(stall, suspect):
    """By brute force: without this rank, the others' calls agree and they do not wait in a circle."""
    calls = {rank: stall.current(rank) for rank in range(stall.mesh.size) if rank != suspect and stall.current(rank)}
    queued = {call for rank in calls for call in stall.unfinished(rank)}
    for one, other in itertools.product(calls.values(), queued):
        if (one.channel, one.number) == (other.channel, other.number) and one != other:
            return False
    return not has_cycle(
        {rank: [m for m in call.members if calls.get(m, call) != call] for rank, call in calls.items()}
    )


@given(strikes(), st.sampled_from(["sleep", "leave"]))
def test_a_rank_that_sleeps_or_leaves_is_named_alone(strike, fault):
    mesh, guilty, at = strike
    stall = Stall(mesh, fault, guilty, at)
    assert named(stall) == {guilty}
    assert hangs.early_exits(stall.snapshots(), range(mesh.size)) == ([guilty] if fault == "leave" else [])


@given(strikes(), st.sampled_from(["skip", "resize"]))
def test_a_skip_or_another_size_names_just_those_who_could_have_caused_it(strike, fault):
    mesh, guilty, at = strike
    stall = Stall(mesh, fault, guilty, at)
    possible = {rank for rank in range(mesh.size) if could_alone_be_guilty(stall, rank)}
    found = named(stall)
    assert guilty in found
    if stall.current(guilty) is None:  # it got to the end, and is missed
        assert found == {guilty}
        return
    # A rank that has never sent or received is taken not to have skipped its first transfer.
    never_used_p2p = {each.rank for each in stall.snapshots() if not each.progress.history.uses_p2p}
    assert possible - never_used_p2p <= found <= possible


@given(strikes(on_gpus=True, timing=False))
def test_a_wedged_gpu_is_named_with_just_those_whose_wedge_would_look_the_same(strike):
    mesh, guilty, at = strike
    stall = Stall(mesh, "wedge", guilty, at)
    evidence = stall.snapshots()
    alike = {rank for rank in range(mesh.size) if Stall(mesh, "wedge", rank, stall.done[rank]).snapshots() == evidence}
    assert named(stall) == alike
    assert "TORCH_NCCL_ENABLE_TIMING" in hangs.blame(evidence, 9).fix


@given(strikes(on_gpus=True, timing=True))
def test_with_timing_a_wedged_gpu_is_named_exactly(strike):
    mesh, guilty, at = strike
    assert named(Stall(mesh, "wedge", guilty, at)) == {guilty}


@given(strikes(), st.data())
def test_after_a_crash_the_stranded_are_those_who_wait_and_no_rank_that_can_run(strike, data):
    mesh, guilty, at = strike
    snapshots = Stall(mesh, "leave", guilty, at).snapshots()
    waiting = {each.rank for each in snapshots if each.progress.pending}

    def with_blocked(ranks):
        return [replace(each, progress=replace(each.progress, blocked=each.rank in ranks)) for each in snapshots]

    assert hangs.stranded(with_blocked(waiting), {guilty}) == waiting
    blocked = data.draw(st.sets(st.sampled_from(sorted(waiting))))
    assert hangs.stranded(with_blocked(blocked), {guilty}) <= blocked
    assert hangs.stranded(with_blocked(waiting), set()) == set()


@pytest.mark.parametrize("fault", ["sleep", "resize", "wedge"])
def test_a_large_mesh(fault):
    assert named(Stall(Mesh(8, 64, 8, run_ahead=4, timing=True, steps=2), fault, 1234, 1)) == {1234}


@given(st.dictionaries(st.integers(0, 7), st.lists(st.integers(0, 7), max_size=3, unique=True)))
def test_the_nodes_on_every_cycle_are_those_whose_removal_leaves_none(edges):
    breakers = {node for node in edges if not has_cycle({k: v for k, v in edges.items() if k != node})}
    found = waits.on_every_cycle(edges)
    if not has_cycle(edges):
        assert found == set()
    elif breakers:
        assert found == breakers
    else:
        assert has_cycle({node: edges[node] for node in found})


def rank(number, *pending, state="running", waiting=None, issued=None, finished=(), uses_p2p=True):
    issued = issued or {"0": 5}
    waiting = ("a collective" if pending else "") if waiting is None else waiting
    return Snapshot(
        number, "n", state, Progress(1, waiting, True, issued, pending, History(issued, finished, uses_p2p))
    )


def reduce(number, elements=8, state="scheduled"):
    return Operation("0", number, "all_reduce", elements, "Float", state=state)


def recv(receiver, sender, number=0):
    return Operation(f"0:{sender}>{receiver}", number, "recv", peer=sender, state="scheduled")


def suspects(*snapshots, **options):
    return set(WaitGraph(snapshots, **options).suspects().ranks)


def test_a_rank_that_got_through_a_mismatched_collective_is_named_and_not_those_left_in_it():
    ahead = rank(1, reduce(6), issued={"0": 6}, finished=(reduce(5, elements=1),))
    assert suspects(rank(0, reduce(5)), ahead, rank(2, reduce(5))) == {1}


def test_a_receive_that_was_posted_early_does_not_hide_the_sleeper():
    assert suspects(rank(0, recv(0, 2), recv(0, 1)), rank(1), rank(2, recv(2, 0))) == {1}


def test_a_ring_of_receives_names_all_of_it():
    assert suspects(*(rank(n, recv(n, (n + 1) % 3000)) for n in range(3000))) == set(range(3000))


@pytest.mark.parametrize(("uses_p2p", "ranks"), [(False, {1}), (True, {0, 1})])
def test_a_receive_that_nobody_serves_is_the_senders_fault_too_if_that_rank_ever_sends(uses_p2p, ranks):
    others = [rank(n, reduce(6), issued={"0": 6}, uses_p2p=uses_p2p) for n in (0, 2)]
    assert suspects(rank(1, recv(1, 0)), *others) == ranks


def test_ranks_that_died_waiting_make_no_party():
    dead = [Snapshot(n, "n", "ended", Progress(1, "a collective", True, {"0": 5})) for n in (0, 1)]
    found = WaitGraph([*dead, rank(2, reduce(5)), rank(3, reduce(5))], gave_up=[0, 1]).suspects()
    assert (found.reason, found.ranks) == (Reason.UNFINISHED, {0, 1, 2, 3})


def test_a_victim_that_holds_the_gil_is_not_named_beside_the_sleeper():
    silent = Snapshot(2, "n", "silent", Progress(1, "a collective", True, {"0": 4}))
    assert suspects(rank(0, reduce(6), issued={"0": 6}), rank(1), silent) == {1}
    assert suspects(replace(silent, rank=0), rank(1), silent) == {1}


@pytest.mark.parametrize(("state", "last_seen_at", "ranks"), [("started", 5, {1}), ("scheduled", 6, {0, 1, 2})])
def test_a_victim_that_holds_the_gil_does_not_hide_a_wedged_gpu(state, last_seen_at, ranks):
    silent = Snapshot(0, "n", "silent", Progress(1, "a collective", True, {"0": last_seen_at}))
    assert suspects(silent, rank(1, reduce(6)), rank(2, reduce(6, state=state))) == ranks


def test_an_exit_is_early_only_where_the_wait_provably_cannot_end():
    gone = rank(1, state="ended")
    broadcast = replace(reduce(5), operation="broadcast")
    smaller_world = replace(reduce(6), group="0/0+2")
    assert hangs.early_exits([rank(0, reduce(6)), gone], [1]) == [1]
    assert hangs.early_exits([rank(0, broadcast), gone], [1]) == []
    assert hangs.early_exits([rank(0, recv(0, 1)), gone], [1]) == []  # its data may be on the way
    assert hangs.suspected_early_exit([rank(0, recv(0, 1)), gone]).ranks == (1,)
    assert hangs.early_exits([rank(0, replace(recv(0, 1), operation="send")), gone], [1]) == [1]
    assert hangs.early_exits([rank(0, smaller_world, issued={"0/0+2": 6}), gone], [1]) == []


def test_a_rank_that_got_through_new_group_by_meeting_the_one_that_it_skipped_is_still_said_to_have_skipped_it():
    peer = Progress(3, "new_group", True, {"0": 1, "1/0+2": 0}, groups_made=3)
    misled = Progress(4, "all_reduce", True, {"0": 1, "1": 1}, (Operation("1", 1, "all_reduce"),), groups_made=2)
    found = WaitGraph(Snapshot(n, "n", "running", each) for n, each in enumerate([peer, peer, misled])).suspects()
    assert (found.reason, found.ranks) == (Reason.SKIPPED_GROUP, {2})
