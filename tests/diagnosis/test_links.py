import itertools

from hypothesis import given
from hypothesis import strategies as st

from forgelaunch.checks import links, trials
from forgelaunch.cli import verdict
from forgelaunch.diagnosis import all_reduce, network
from forgelaunch.protocol.evidence import Link
from forgelaunch.protocol.fault import folded, host_fault
from forgelaunch.protocol.report import NodeReport, Report


def observe(hosts, broken, *, thorough=True):
    offsets = links.link_offsets(len(hosts), thorough=thorough)
    calls = [(host, hosts[(i + offset) % len(hosts)]) for i, host in enumerate(hosts) for offset in offsets]
    return [Link(a, b, "dropped" if broken(a, b) else "ok") for a, b in calls]


@st.composite
def clusters(draw):
    hosts = [f"n{number}" for number in range(draw(st.integers(2, 9) | st.integers(33, 40)))]
    bad = draw(st.sets(st.sampled_from(hosts), max_size=3))
    cuts = draw(st.sets(st.sampled_from(list(itertools.permutations(hosts, 2))), max_size=4))
    island = draw(st.just(set()) | st.sets(st.sampled_from(hosts), min_size=2))
    return hosts, bad, cuts, island


@given(clusters(), st.booleans())
def test_a_host_that_works_with_any_other_is_never_the_sole_culprit(cluster, thorough):
    hosts, bad, cuts, island = cluster
    seen = observe(
        hosts, lambda a, b: {a, b} & bad or (a, b) in cuts or (a in island) != (b in island), thorough=thorough
    )
    failed = {frozenset((link.source, link.target)) for link in seen if link.outcome != "ok"}
    working = {host for link in seen if {link.source, link.target} not in failed for host in (link.source, link.target)}
    faults = network.blame_links(seen, hosts, {})
    assert bool(faults) == bool(failed)
    assert not [fault for fault in faults if len(fault.hosts) == 1 and fault.hosts[0] in working]
    # Every failure is told, and following the advice leaves none.
    named, out = ({host for fault in faults for host in getattr(fault, field)} for field in ("hosts", "exclude"))
    assert all(pair & named for pair in failed)
    assert not working or all(pair & out for pair in failed)


@given(clusters(), st.booleans())
def test_bad_hosts_are_named_exactly(cluster, thorough):
    hosts, bad, _, _ = cluster
    faults = network.blame_links(observe(hosts, lambda a, b: {a, b} & bad, thorough=thorough), hosts, {})
    if len(hosts) - len(bad) >= 2:
        assert {(fault.kind, fault.hosts) for fault in faults} == {("host", (host,)) for host in bad}
    else:
        assert all(len(fault.hosts) > 1 for fault in faults)


def test_one_bad_link_among_three_hosts_names_both_ends():
    (fault,) = network.blame_links(observe(["a", "b", "c"], lambda x, y: {x, y} == {"a", "b"}), ["a", "b", "c"], {})
    assert (fault.kind, fault.hosts, fault.exclude) == ("link", ("a", "b"), ("b",))


@given(st.integers(3, 12), st.data())
def test_only_the_slow_host_is_slow_even_on_a_noisy_machine(size, data):
    hosts = [f"n{number}" for number in range(size)]
    slow = data.draw(st.sampled_from([None, *hosts]))
    matches = list(itertools.chain(*trials.rounds(hosts)[: 2 + size % 2]))
    best = all_reduce.best_bandwidths(
        (pair, 0.01 if slow in pair else data.draw(st.floats(0.3, 1))) for pair in matches
    )
    faults, warnings = all_reduce.blame_slow_hosts(best, None)
    assert (faults, [each.hosts for each in warnings]) == ([], [(slow,)] if slow else [])
    assert [each.hosts for each in all_reduce.blame_slow_hosts(best, 0.1)[0]] == ([(slow,)] if slow else [])


def test_the_matrix_of_64_hosts_fits_80_columns_without_colour():
    nodes = [NodeReport(f"a-long-name-{number:03}", address="10.0.0.1") for number in range(64)]
    report = Report(status="unhealthy", bad_links=(Link(nodes[1].host, nodes[63].host, "small-only"),))
    lines = [line.plain for line in verdict.matrix(nodes, report)]
    assert max(map(len, lines)) <= 80
    assert lines[3].endswith("001 .\\" + "." * 61 + "M")


def test_hosts_with_the_same_fault_share_one_sentence():
    faults = [host_fault("lost", host, "was lost.") for host in ("a", "b")]
    assert [each.summary for each in folded(faults)] == ["a, like b, was lost."]
    assert folded(faults[:1]) == faults[:1]
