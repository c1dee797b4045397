"""Reading the recorder. The entries have the forms that torch 2.13, 2.14 and 2.16 dump."""

from dataclasses import replace

from meshes import entry

from forgelaunch.worker.private import Group
from forgelaunch.worker.recorder import Reader, Transfer

READER = Reader(rank=2, world_size=4)
WORLD = Group("0", {0: 0, 1: 1, 2: 2, 3: 3}, 1, frozenset(["nccl"]))


def batch(first, collective, p2p, state):
    members = [entry(first, "nccl:send 2->3", collective, p2p), entry(first + 1, "nccl:recv 2<-1", collective, p2p)]
    return [*members, entry(first + 2, "nccl:coalesced", collective, p2p, state)]


def pending(*entries, live=(WORLD,), call=None):
    found, _ = READER.read([{"entries": list(entries)}], live, [], call)
    return [(each.operation, each.number, each.peer) for each in found]


def test_the_members_of_a_finished_batch_are_finished_though_they_never_retire():
    assert pending(*batch(0, 0, 1, "completed"), entry(3, "nccl:all_reduce", 1, 1)) == [("all_reduce", 1, None)]
    assert pending(entry(0, "nccl:broadcast", 1), entry(1, "nccl:allgather_coalesced", 1, 0, "completed")) == []


def test_an_unfinished_batch_shows_its_transfers_and_does_not_swallow_the_collective_before_it():
    entries = [*batch(0, 0, 1, "completed"), entry(3, "nccl:all_reduce", 1, 1), *batch(4, 1, 2, "scheduled")]
    assert pending(*entries) == [("all_reduce", 1, None), ("send", 2, 3), ("recv", 2, 1)]


def test_transfers_are_not_numbered_once_the_recorder_has_dropped_entries():
    assert pending(entry(5000, "nccl:recv 2<-1", 100, 7)) == [("recv", 0, 1)]


def test_a_peer_is_given_by_its_rank_in_the_job():
    pair = Group("5", {1: 0, 2: 1}, 0, frozenset(["nccl"]))
    assert pending(entry(0, "nccl:recv 1<-0", 0, 1, group="5"), live=[pair]) == [("recv", 1, 1)]
    assert pending(live=[pair], call=Transfer("5", "send", 0)) == [("send", 0, 1)]


def test_shapes_may_differ_and_so_may_the_sizes_of_an_all_to_all():
    def elements(name, shape):
        return READER.read([{"entries": [entry(0, name, 1, shape=shape)]}], [WORLD], [])[0][0].elements

    assert [elements("nccl:all_reduce", (8, 8)), elements("nccl2:all_reduce", (64,))] == [64, 64]
    assert elements("nccl:all_to_all", (8,)) is None


def test_a_destroyed_group_keeps_its_count_and_has_nothing_pending():
    dump = {"entries": [entry(0, "nccl:all_reduce", 9)], "pg_config": {"0": {"ranks": "[0, 1, 2, 3]"}}}
    found, history = READER.read([dump], [], [])
    assert (found, history.issued) == ((), {"0": 9})


def test_the_entries_of_an_earlier_group_of_the_same_name_are_passed_over():
    assert (
        pending(entry(0, "nccl:all_reduce", 9, pg_id=0), entry(1, "nccl:all_reduce", 1, 0, "completed", pg_id=1)) == []
    )


def test_a_group_that_has_been_made_again_starts_from_nothing():
    _, history = READER.read([{"entries": [entry(0, "nccl:all_reduce", 9)]}], [replace(WORLD, count=0)], [])
    assert history.issued == {"0": 0}


def test_a_group_with_two_backends_has_two_series():
    mixed = replace(WORLD, backends=frozenset(["gloo", "nccl"]))
    _, history = READER.read([{"entries": [entry(0, "nccl:all_reduce", 9)]}], [mixed], [])
    assert history.issued == {"0": 9, "0/cpu": 0}
