"""Hosts from a host file, over real sshd."""

import os

import pytest
from support import ROOT

WHERE = """
hosts = open(os.environ["FORGELAUNCH_HOSTFILE"]).read()
note("where", [os.uname().nodename, step(), dict(os.environ), os.getcwd(), hosts])
"""


@pytest.mark.fresh
@pytest.mark.core
def test_a_job_trains_across_hosts_with_decoys_bad_names_and_a_chatty_shell(work, make_lab):
    lab = make_lab(3)
    lab.do("decoy")
    lab.do("loopname")
    chatty = work.write("bashrc", 'echo "Welcome!"; printf "no newline"; echo "[\\"Job\\"]" >&2')
    lab.run("node02", "mount", "--bind", str(work.path / chatty), "/etc/bash.bashrc")
    work.write("hosts", "node03 slots=2\r\nnode01:1  # the launcher's own\r\nroot@node02")
    awkward = {
        "NCCL_A": "64(x2)",
        "TORCH_B": '{"a": "b\'s"}',
        "UCX_C": "two\nlines $HOME `x`",
        "LD_LIBRARY_PATH": "/a b:/c",
        "MY_TOKEN": "hunter2",
    }
    script = work.script(WHERE + 'print("from", RANK); await_file("go")', join=True)
    launch = work.forgelaunch(
        "run", "--hostfile=hosts", "--forward-env=MY_*", script, on=lab.on("node01"), env={**awkward, "OTHER": "x"}
    )
    seen = work.await_notes(launch, "where", 4)
    assert not [process for process in work.processes() if "hunter2" in " ".join(process.cmdline())]
    assert len([process for process in work.processes() if process.name() == "ssh"]) == 2
    work.write("go", "")
    launch.ends(0)
    assert [seen[rank][:2] for rank in range(4)] == [["node03", 4], ["node03", 4], ["node01", 4], ["node02", 4]]
    _, _, env, folder, hosts = seen[3]
    assert {name: env[name] for name in awkward} == awkward
    assert not {"OTHER", "CUDA_VISIBLE_DEVICES"} & env.keys()
    assert (env["NCCL_SOCKET_IFNAME"], env["GLOO_SOCKET_IFNAME"], env["MASTER_ADDR"]) == ("=fab0", "fab0", "10.77.0.3")
    assert (folder, hosts) == (str(work.path), "node03 slots=2\nnode01 slots=1\nnode02 slots=1\n")
    assert sorted(launch.out.splitlines()) == [
        "[node01 rank 2] from 2",
        "[node02 rank 3] from 3",
        "[node03 rank 1] from 1",
        "from 0",
    ]
    assert "hunter2" not in launch.report_path.read_text()
    assert "root@node02" in launch.report["warnings"][0]["summary"]
    remote = seen[0][2]
    assert (remote["OTHER"], remote["HOME"] == work.environ["HOME"]) == ("x", False)
    assert "CUDA_VISIBLE_DEVICES" not in remote
    work.await_no_process()


def test_calls_that_a_jump_host_drops_are_made_again(work, make_lab):
    lab = make_lab(6)
    lab.run("login", "sh", "-c", "printf 'Host node*\\n ProxyJump login:2222\\n' >>/etc/ssh/ssh_config")
    lab.run("login", "sh", "-c", "sed -n 's/^login,/[login]:2222,/p' /etc/ssh/ssh_known_hosts >/run/k")
    lab.run("login", "sh", "-c", "cat /run/k >>/etc/ssh/ssh_known_hosts")
    options = ["-p2222", "-oMaxStartups=1", "-oPidFile=none", "-h/etc/ssh/login_key"]
    jump = work.spawn(*lab.on("login"), "/usr/sbin/sshd", "-D", "-e", *options)
    jump.sees("Server listening")
    probe = work.forgelaunch("probe", "--quick", "--hosts=node[01-06]", on=lab.on("login")).ends(0)
    assert (len(probe.report["nodes"]), "past MaxStartups" in jump.err) == (6, True)


def test_ipv6_only_hosts_without_a_shared_disk(work, make_lab):
    lab = make_lab(2)
    for number, host in enumerate(lab.nodes, 1):
        lab.run(host, "sysctl", "-q", "net.ipv6.conf.fab0.disable_ipv6=0")
        lab.run(host, "ip", "address", "add", f"fd77::{number}/64", "dev", "fab0", "nodad")
        lab.run(host, "ip", "-4", "address", "flush", "dev", "fab0")
    lab.run(
        "node02",
        "sh",
        "-c",
        "sed -n 's/^node02,/fd77::2,/p' /etc/ssh/ssh_known_hosts >/run/k; cat /run/k >>/etc/ssh/ssh_known_hosts",
    )
    lab.run("node02", "mount", "-t", "tmpfs", "own", str(work.path / "home"))
    script = work.script('print("sum", step(), os.environ["NCCL_SOCKET_FAMILY"])', join=True)
    launch = work.forgelaunch("run", "--hosts=[fd77::1]:1,fd77::2", script, on=lab.on("node01")).ends(0)
    assert [node["address"] for node in launch.report["nodes"]] == ["fd77::1", "fd77::2"]
    with open(f"{launch.report['run_dir']}/attempt-0/rank-1.log") as log:
        assert "sum 2 AF_INET6" in log.read()


@pytest.mark.fresh("node")
def test_what_one_host_lacks_is_named(work, make_lab):
    lab = make_lab(3)
    script = work.script("", "src/train.py")
    lab.run("node02", "mount", "-t", "tmpfs", "own", str(work.path / "src"))
    launch = work.forgelaunch("run", "--hosts=node[01-03]", script, on=lab.on("login")).ends(2)
    assert launch.fault["hosts"] == ["node02"]
    assert "no script" in launch.err

    other = work.write("version.py", '__version__ = "0.0.1"')
    lab.run("node03", "mount", "--bind", str(work.path / other), str(ROOT / "forgelaunch/__init__.py"))
    lab.run("node01", "mount", "-t", "tmpfs", "own", str(work.path.parent))
    launch = work.forgelaunch("probe", "--quick", "--hosts=node[02-03],nobody@node09", on=lab.on("login")).ends(69)
    assert [(each["kind"], each["hosts"]) for each in sorted(launch.report["faults"], key=lambda f: f["hosts"])] == [
        ("version", ["node03"]),
        ("host", ["node09"]),
    ]
    assert "Could not resolve hostname node09" in launch.err
    assert "node01 has no folder" in work.forgelaunch("run", "--hosts=node01", script, on=lab.on("login")).ends(2).err


@pytest.mark.compiler
def test_other_code_and_another_checkpoint_on_one_host_are_named(work, make_lab):
    lab = make_lab(3)
    script = work.script("""
        import torch, hyper
        weight = torch.ones(1, requires_grad=True)
        optimizer, weight.grad = torch.optim.Adam([weight]), torch.ones(1)
        moments = {name: torch.zeros(1) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.tensor(float(hyper.STEP)), **moments}
        __import__("later")
        optimizer.step()
    """)
    work.write("hyper.py", "STEP = 11\n")
    lab.run("node03", "mount", "--bind", str(work.path / "hyper.py"), str(work.path / work.write("later.py", "")))
    for host, text in (("node01", "STEP = 11\r\n"), ("node02", "STEP = 0\n")):
        (work.path / host).write_bytes(text.encode())
        lab.run(host, "mount", "--bind", str(work.path / host), str(work.path / "hyper.py"))
    flags, variables = ["--hosts=node[01-03]", "--no-health"], {"PYTHONDONTWRITEBYTECODE": "1"}
    warnings = work.forgelaunch("run", *flags, script, on=lab.on("login"), env=variables).ends(0).report["warnings"]
    code, later, resumed = sorted(warnings, key=lambda each: each["kind"])
    assert (later["kind"], later["hosts"], "later.py" in later["summary"]) == ("mismatch", ["node03"], True)
    assert (code["kind"], code["hosts"], "hyper.py" in code["summary"]) == ("mismatch", ["node02"], True)
    assert (resumed["kind"], resumed["ranks"]) == ("not-resumed", [1])


def test_one_machine_under_two_names_is_refused_and_an_alias_works(work, make_lab):
    lab = make_lab(1)
    lab.run("login", "sh", "-c", "printf 'Host big\\n HostName node01\\n' >>/etc/ssh/ssh_config")
    assert (
        work.forgelaunch("probe", "--quick", "--hosts=big", on=lab.on("login")).ends(0).report["nodes"][0]["host"]
        == "big"
    )
    assert (
        "same machine" in work.forgelaunch("probe", "--quick", "--hosts=big,10.77.0.1", on=lab.on("login")).ends(2).err
    )


def test_slots_can_be_picked(work, make_lab):
    lab = make_lab(2)
    script = work.script('note("gpus", os.environ["CUDA_VISIBLE_DEVICES"])')
    work.forgelaunch(
        "run", "--backend=gloo", "--hosts=node01:4,node02:4", "--include=node02:1,3", script, on=lab.on("login")
    ).ends(0)
    assert work.notes("gpus") == {0: "1,3", 1: "1,3"}


def test_the_first_failure_stops_every_node(work, make_lab):
    lab = make_lab(2)
    script = work.script("RANK == 3 and 1 / 0\nstep() if RANK else time.sleep(999)", join=True)
    launch = work.forgelaunch("run", "--hosts=node01:2,node02:2", script, on=lab.on("login")).ends(1)
    assert launch.blamed == ("error", ["node02"], [3])
    work.await_no_process()


def test_an_ssh_that_times_out_because_it_was_stopped_is_dialled_again(work, make_lab):
    first = "case $* in *BatchMode*) mkdir once && kill -STOP $$ && echo Connection timed out >&2 && exit 255;; esac"
    work.program("bin/ssh", f'#!/bin/sh\n{first}\nexec /usr/bin/ssh "$@"')
    env = {"PATH": f"{work.path}/bin:{work.environ['PATH']}"}
    launch = work.forgelaunch("probe", "--quick", "--hosts=node01", on=make_lab(1).on("login"), env=env).ends(0)
    assert "ssh to node01 had been stopped" in launch.err


def test_logins_that_hang_do_not_keep_the_other_hosts_from_being_tried(work, make_lab):
    lab = make_lab(1)
    work.program(
        "bin/ssh", '#!/bin/sh\ncase "$*" in *-G*stuck*) exit 1;; *stuck*) exec sleep 999;; esac\nexec /usr/bin/ssh "$@"'
    )
    env = {"PATH": f"{work.path}/bin:{work.environ['PATH']}", "FORGELAUNCH_CONNECT_TIMEOUT": "3"}
    flags = ["--quick", "--hosts=stuck[01-32],node01", "--join-timeout=20"]
    fault = work.forgelaunch("probe", *flags, on=lab.on("login"), env=env).ends(69).fault
    assert (len(fault["hosts"]), "node01" in fault["hosts"]) == (32, False)


@pytest.mark.parametrize("feed", ["cat data | {}", "{} <data"])
def test_piped_input_reaches_a_remote_rank_0_whole_and_is_left_if_that_reads_none(work, make_lab, feed):
    (work.path / "data").write_bytes(data := os.urandom(3 << 20))
    script = work.script('sys.argv[1] == "reads" and open("got", "wb").write(sys.stdin.buffer.read())')
    both = "; ".join(f"forgelaunch run --hosts=node01:1 --no-health {script} {each}" for each in ("idles", "reads"))
    work.spawn(*make_lab(1).on("login"), "sh", "-c", feed.format(f"({both})")).ends(0)
    assert (work.path / "got").read_bytes() == data


def test_a_breakpoint_works_on_another_host(work, make_lab):
    script = work.script("secret = 6 * 7\nif RANK == 1: breakpoint()\nnote('went on')")
    with open(work.path / work.write("typed", "p secret + 1000\nc\n")) as typed:
        flags = ["--hosts=node01:1,node02:1", "--debug-rank=1", "--no-health"]
        launch = work.forgelaunch("run", *flags, script, on=make_lab(2).on("login"), stdin=typed).ends(0)
    assert ("\n(Pdb) 1042" in launch.out, len(work.notes("went on"))) == (True, 2)
