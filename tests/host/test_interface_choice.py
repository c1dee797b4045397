import ctypes.util
import itertools
import json
import re
import sys
from pathlib import Path

import pytest

from forgelaunch.checks import links, trials
from forgelaunch.host import choice
from forgelaunch.host.interfaces import nccl_select
from forgelaunch.protocol import codec
from forgelaunch.protocol.network import Interface, Offer

# NCCL picks its bootstrap interface here, and logs it. No GPU is needed.
ASK_NCCL = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).ncclGetUniqueId(ctypes.create_string_buffer(128))"
READ = (
    "from forgelaunch.protocol.codec import dumps; "
    "from forgelaunch.host.interfaces import *; print(dumps(read_interfaces()))"
)
VALUES = [
    *("eth", "eth1", "=eth1", "=eth10,eth1", "ib,eth", "^lo", "^eth,lo", "^=lo,fab0", "^=lo,fab0,eth10", "^docker"),
    *("=a,=eth1", "a,^lo", "=^lo", "a, eth", "eth*", "eth1:7", ",,ib", "down0", "bare0", "six", "^lo,fab,eth,ib"),
]


def offer(**addresses):
    return Offer(tuple(Interface(name, True, (address,)) for name, address in addresses.items()))


def best(**offers):
    return [endpoint.interface for endpoint in choice.candidates(offers)[0].values()]


def test_our_reading_of_the_grammar_is_nccls_own(work, make_lab):
    library = next(Path(sys.prefix).glob("lib/*/site-packages/nvidia/nccl/lib/libnccl.so.2"), None)
    if not (library := library or ctypes.util.find_library("nccl")):
        pytest.skip("needs libnccl: pip install nvidia-nccl-cu13")
    lab = make_lab(1)
    for number, name in enumerate(["eth10", "eth1", "ib0", "down0", "bare0", "six0"]):
        lab.run(
            "node01",
            "ip",
            "link",
            "add",
            name,
            "index",
            str(30 + 2 * number),
            "type",
            "veth",
            "peer",
            "name",
            f"x{name}",
            "index",
            str(31 + 2 * number),
        )
        lab.run(
            "node01", "sh", "-ec", f"ip link set x{name} up; ip link set {name} {'down' if name == 'down0' else 'up'}"
        )
        if name != "down0":
            lab.await_link("node01", name)
        if name == "six0":
            lab.run(
                "node01",
                "sh",
                "-ec",
                "sysctl -q net.ipv6.conf.six0.disable_ipv6=0; ip address add fd00:6::1/64 dev six0 nodad",
            )
        elif name != "bare0":
            lab.run("node01", "ip", "address", "add", f"10.9{number}.0.1/24", "dev", name)
    interfaces = [codec.load(Interface, each) for each in json.loads(lab.run("node01", sys.executable, "-c", READ))]
    for value in VALUES:
        environ = {**work.environ, "NCCL_SOCKET_IFNAME": value, "NCCL_DEBUG": "INFO"}
        said = lab.run("node01", sys.executable, "-c", ASK_NCCL, str(library), env=environ)
        theirs = re.findall(r"Bootstrap ?: Using (\w+)", said)
        assert theirs or "no socket interface found" in said, said
        assert [each.name for each in nccl_select(value, interfaces)[:1]] == theirs, value


def test_nccl_takes_every_match_in_the_kernels_order():
    interfaces = offer(lo="127.0.0.1/8", eth10="10.0.0.1/8", eth1="11.0.0.1/8").interfaces
    selected = {
        value: [each.name for each in nccl_select(value, interfaces)] for value in ("eth1", "=eth1,lo", "^eth10")
    }
    assert selected == {"eth1": ["eth10", "eth1"], "=eth1,lo": ["lo", "eth1"], "^eth10": ["lo", "eth1"]}


def test_tunnels_and_bridges_lose_to_the_fabric_whatever_it_is_called():
    shared = {"lo": "127.0.0.1/8", "rsip": "172.30.48.181/32", "docker0": "172.17.0.1/16"}
    a = offer(**shared, **{"br-1f": "172.18.0.1/16"}, eno1="10.0.0.1/24")
    b = offer(**shared, **{"br-9c": "172.19.0.1/16"}, eth0="10.0.0.2/24")
    assert best(a=a, b=b) == ["eno1", "eth0"]


def test_infiniband_comes_first_and_routed_fabrics_are_matched_by_name():
    assert best(a=offer(eth0="10.0.0.1/24", ib0="10.1.1.1/24"), b=offer(eth0="10.0.0.2/24", ib0="10.1.2.1/24")) == [
        "ib0",
        "ib0",
    ]


def test_one_family_serves_the_whole_job():
    assert choice.candidates({"a": offer(eth0="10.0.0.1/24"), "b": offer(eth0="fd00::2/64")}) == []


@pytest.mark.parametrize("hosts", [2, 5, 32, 33, 1000])
def test_the_link_sample_is_thorough_up_to_32_hosts_and_always_two_way(hosts):
    offsets = links.link_offsets(hosts, thorough=False)
    assert len(offsets) == (hosts - 1 if hosts <= 32 else 6)
    assert {-offset % hosts for offset in offsets} == set(offsets) - {0}


@pytest.mark.parametrize("hosts", [128, 129, 1000, 100_000])
def test_a_probe_checks_every_pair_up_to_128_hosts_and_then_about_64_partners(hosts):
    offsets = links.link_offsets(hosts, thorough=True)
    assert len(offsets) == 127 if hosts == 128 else 48 <= len(offsets) <= 66
    assert {-offset % hosts for offset in offsets} == set(offsets) - {0}


@pytest.mark.parametrize("size", range(2, 9))
def test_rounds_meet_thorough_once_and_use_nobody_twice(size):
    rounds = trials.rounds(range(size))
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(size), 2))
    assert all(len(set(itertools.chain(*each))) == 2 * len(each) for each in rounds)


def host(number, **speeds):
    addresses = {name: f"10.{subnet}.0.{number}/24" for subnet, name in enumerate(speeds)}
    return Offer(tuple(Interface(name, True, (addresses[name],), speed) for name, speed in speeds.items()))


@pytest.mark.parametrize(
    ("speeds", "exported"),
    [
        ({"eno1": 1000, "ens1f0": 100_000}, "=ens1f0,eno1"),
        ({"eth0": 25_000, "eth1": 25_000, "docker0": 10_000, "tun0": 100_000}, "=eth0,eth1"),
        ({"eth0": 25_000, "tap0": 100_000}, "=eth0"),
        ({"eno1": 1000, "ib0": 0, "ib1": 0}, "=ib0,ib1"),
        ({"ens1f0": 400_000, "ib0": 100_000}, "=ens1f0,ib0"),
    ],
)
def test_the_fastest_comes_first_and_nccl_keeps_every_real_interface_that_it_would_have_used(speeds, exported):
    offers = {"a": host(1, **speeds), "b": host(2, **speeds)}
    first, *others = choice.candidates(offers)
    rails = [network["a"].interface for network in choice.companions(offers, first, others)]
    assert choice.exports(offers["a"], first["a"], rails)["NCCL_SOCKET_IFNAME"] == exported
