"""Faults of the network, named by `probe` and by `run`."""

import pytest

HOSTS = "--hosts=node[01-04]"
# Its first packet has 16 bytes of data, of which the first four are hexadecimal digits.
DROPS_THE_LINK_CHECK = (
    "add table ip f; add chain ip f i { type filter hook input priority 0; }; add rule ip f i iif fab0 ip length 68 "
    + " ".join(f"@th,{256 + 8 * byte},8 {{ 0x30-0x39, 0x61-0x66 }}" for byte in range(4))
    + " drop"
)


def probe(work, lab, *flags, on="login", **options):
    return work.forgelaunch("probe", "--quick", *flags, on=lab.on(on), **options)


def faults(launch):
    return sorted((each["kind"], each["hosts"]) for each in launch.report["faults"])


def add_network(lab, names, subnet):
    """A second link between node01 and node02."""
    peer = lab.run("node02", "sh", "-c", "setsid -f sh -c 'echo $$; exec sleep 999 >&- 2>&-'").strip()
    lab.run("node01", "ip", "link", "add", names[0], "type", "veth", "peer", "name", names[1], "netns", peer)
    for number, (host, name) in enumerate(zip(lab.nodes, names, strict=False), 1):
        lab.run(host, "ip", "address", "add", f"{subnet}.{number}/24", "dev", name)
        lab.run(host, "ip", "link", "set", name, "up")
    for host, name in zip(lab.nodes, names, strict=False):
        lab.await_link(host, name)


def add_dead_end(lab, name, subnet):
    for number, host in enumerate(lab.nodes, 1):
        # A bridge with no carrier would be passed over, so this is a link that leads nowhere.
        lab.run(host, "sh", "-ec", f"ip link add {name} type veth peer name x{name}; ip link set x{name} up")
        lab.run(host, "sh", "-ec", f"ip address add {subnet}.{number}/24 dev {name}; ip link set {name} up")
        lab.await_link(host, name)


@pytest.mark.parametrize(
    ("damage", "on", "expected", "words"),
    [
        ([("cut", "node02", "node03")], "login", [("link", ["node02", "node03"])], "dropped"),
        ([("cut", "node01", "node03")], "node01", [("link", ["node01", "node03"])], "dropped"),
        ([("mtu", "node02")], "login", [("host", ["node02"])], "small packets pass"),
        ([("mtu", "node01")], "node01", [("host", ["node01"])], "small packets pass"),
        ([("cut", "node03", f"node0{n}") for n in (1, 2, 4)], "login", [("host", ["node03"])], "every other host"),
        ([("cut", "node01", f"node0{n}") for n in (2, 3, 4)], "node01", [("host", ["node01"])], "not checked"),
        (
            [("cut", "node04", "login"), ("cut", "node01", "node02")],
            "login",
            [("host", ["node04"]), ("link", ["node01", "node02"])],
            "--exclude",
        ),
        (
            [("cut", a, b) for a in ("node01", "node02") for b in ("node03", "node04")],
            "login",
            [("partition", [f"node0{n}" for n in range(1, 5)])],
            "node01 and node02 | node03 and node04",
        ),
    ],
    ids=[
        "link",
        "the launcher's link",
        "MTU",
        "the launcher's MTU",
        "host",
        "the launcher's host",
        "two at once",
        "partition",
    ],
)
def test_each_fault_is_named_exactly(work, make_lab, damage, on, expected, words):
    lab = make_lab(4)
    for each in damage:
        lab.do(*each)
    launch = probe(work, lab, HOSTS, on=on).ends(69)
    assert faults(launch) == expected
    assert words in launch.err
    work.await_no_process()


def test_a_firewall_is_told_from_a_cut_and_the_advice_works(work, make_lab):
    lab = make_lab(4)
    lab.refuse("node04", "10.77.0.2")
    launch = probe(work, lab, HOSTS, "--write-hostfile=good").ends(69)
    assert launch.report["bad_links"] == [{"source": "node02", "target": "node04", "outcome": "refused"}]
    assert " 2 node02 . \\ . R" in launch.err
    assert launch.err.endswith("--exclude node04\n")
    assert (work.path / "good").read_text() == "node01\nnode02\nnode03\n"
    assert probe(work, lab, "--hostfile=good").ends(0).report["links_checked"] == 6
    probe(work, lab, HOSTS, "--exclude=node04").ends(0)


def test_run_names_a_cut_link_before_the_script_starts(work, make_lab):
    lab = make_lab(3)
    lab.do("cut", "node02", "node03")
    launch = work.forgelaunch("run", "--hosts=node[01-03]", work.script('note("ran")'), on=lab.on("login")).ends(69)
    assert (launch.blamed, work.notes("ran")) == (("link", ["node02", "node03"], []), {})


def test_a_job_goes_on_if_only_the_link_check_fails(work, make_lab):
    lab = make_lab(2)
    lab.run("node02", "nft", DROPS_THE_LINK_CHECK)
    script = work.script('note("sum", step())', join=True)
    launch = work.forgelaunch("run", "--hosts=node[01-02]", "--health-timeout=60", script, on=lab.on("login")).ends(0)
    assert (work.notes("sum"), [each["kind"] for each in launch.report["warnings"]]) == ({0: 2, 1: 2}, ["link"])
    assert faults(probe(work, lab, "--hosts=node[01-02]").ends(69)) == [("link", ["node01", "node02"])]


def test_slow_hosts_are_named_and_their_partners_are_not(work, make_lab):
    lab, slow = make_lab(4), ["node01", "node03"]
    for host in slow:
        lab.do("slow", host)
    report = work.forgelaunch("probe", HOSTS, on=lab.on("login")).ends(0).report
    assert sorted((each["kind"], each["hosts"]) for each in report["warnings"]) == [("slow", [host]) for host in slow]


def test_a_host_that_fails_only_with_others_is_isolated(work, make_lab):
    lab = make_lab(3)
    work.sabotage("os.uname().nodename == 'node02' and SIZE > 1", "args[0].add_(1)")
    launch = work.forgelaunch("probe", "--hosts=node[01-03]", on=lab.on("login")).ends(69)
    assert (launch.blamed, launch.fault["exclude"]) == (("gate", ["node02"], [1]), ["node02"])


def test_infiniband_is_preferred_only_if_it_works(work, make_lab):
    lab = make_lab(2)
    add_dead_end(lab, "ib0", "10.80.0")
    assert [node["interface"] for node in probe(work, lab, "--hosts=node01,node02").ends(0).report["nodes"]] == [
        "fab0"
    ] * 2
    add_network(lab, ["ib1", "ibp5s0"], "10.81.0")
    assert [node["interface"] for node in probe(work, lab, "--hosts=node01,node02").ends(0).report["nodes"]] == [
        "ib1",
        "ibp5s0",
    ]


def test_a_chosen_interface_is_validated_and_never_replaced(work, make_lab):
    lab, hosts = make_lab(2), "--hosts=node01,node02"
    lab.do("decoy")
    add_network(lab, ["eth1", "eth1"], "10.81.0")
    add_dead_end(lab, "eth10", "10.82.0")
    add_network(lab, ["eno1", "eth0"], "10.83.0")

    def chosen(*flags, **options):
        return [node["interface"] for node in probe(work, lab, hosts, *flags, **options).ends(0).report["nodes"]]

    assert chosen("--interface=eth1") == chosen(env={"NCCL_SOCKET_IFNAME": "=eth1"}) == ["eth1", "eth1"]
    assert chosen("--interface=10.83.0.0/24") == ["eno1", "eth0"]
    work.write("per-host.toml", 'interface = "eno1"\n[interfaces]\n"node[02-09]" = "eth0"')
    assert chosen("--config=per-host.toml") == ["eno1", "eth0"]

    lab.run("node02", "ip", "address", "add", "10.84.0.2/24", "dev", "eth1")
    assert "later address of eth1" in probe(work, lab, "--hosts=node02", "--interface=10.84.0.0/24").ends(2).err
    prefix = probe(work, lab, hosts, env={"NCCL_SOCKET_IFNAME": "eth1"}).ends(69)
    assert "eth10" in prefix.fault["summary"]
    tunnel = probe(work, lab, hosts, "--interface=rsip").ends(69)
    assert "172.30.48.181" in tunnel.fault["summary"]
    assert "eth1 would" in tunnel.fault["fix"]
    missing = probe(work, lab, hosts, "--interface=eno1").ends(69)
    assert (missing.fault["hosts"], missing.fault["kind"]) == (["node02"], "interface")


def test_nccl_keeps_every_rail_that_works_with_the_fastest_first(work, make_lab):
    lab = make_lab(2)
    add_network(lab, ["eth1", "eth1"], "10.81.0")
    add_dead_end(lab, "eth2", "10.82.0")
    work.write("speed", "100000\n")
    for host in lab.nodes:
        lab.run(host, "mount", "--bind", str(work.path / "speed"), "/sys/class/net/eth1/speed")
    script = work.script('note("names", os.environ["NCCL_SOCKET_IFNAME"])')
    launch = work.forgelaunch("run", "--hosts=node[01-02]", script, on=lab.on("login")).ends(0)
    assert (work.notes("names"), launch.report["warnings"]) == ({0: "=eth1,fab0", 1: "=eth1,fab0"}, [])


def test_the_link_check_can_be_skipped(work, make_lab):
    lab = make_lab(2)
    lab.do("cut", "node01", "node02")
    assert probe(work, lab, "--hosts=node[01-02]", "--skip-check=links").ends(0).report["links_checked"] == 0


def test_sixteen_hosts_raise_no_alarm(work, make_lab):
    lab = make_lab(16)
    report = probe(work, lab, "--hosts=node[01-16]").ends(0).report
    assert (report["links_checked"], report["warnings"]) == (16 * 15, [])
