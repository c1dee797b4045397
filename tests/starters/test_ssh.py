"""Hosts from a host file, over real sshd."""

import os
import signal

import pytest
import torch
from support import EXAMPLE, ROOT, TRAINS_UNTIL_GO, own_processes

WHERE = """
hosts = open(os.environ["FORGELAUNCH_HOSTFILE"]).read()
note("where", [os.uname().nodename, step(), dict(os.environ), os.getcwd(), hosts])
"""
IDLE = 'note("up", os.getpid()); time.sleep(999)'
COLD = "--start=cold"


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


@pytest.mark.long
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


@pytest.mark.long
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


@pytest.mark.long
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


@pytest.mark.long
def test_other_code_and_another_checkpoint_on_one_host_are_named(work, make_lab):
    lab = make_lab(3)
    script = work.script("""
        import torch, hyper
        weight = torch.ones(1, requires_grad=True)
        optimizer, weight.grad = torch.optim.Adam([weight]), torch.ones(1)
        moments = {name: torch.zeros(1) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.tensor(float(hyper.STEP)), **moments}
        optimizer.step()
    """)
    work.write("hyper.py", "STEP = 11\n")
    for host, text in (("node01", "STEP = 11\r\n"), ("node02", "STEP = 0\n")):
        (work.path / host).write_bytes(text.encode())
        lab.run(host, "mount", "--bind", str(work.path / host), str(work.path / "hyper.py"))
    flags, variables = ["--hosts=node[01-03]", "--no-health"], {"PYTHONDONTWRITEBYTECODE": "1"}
    code, resumed = (
        work.forgelaunch("run", *flags, script, on=lab.on("login"), env=variables).ends(0).report["warnings"]
    )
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


@pytest.mark.long
def test_slots_can_be_picked(work, make_lab):
    lab = make_lab(2)
    script = work.script('note("gpus", os.environ["CUDA_VISIBLE_DEVICES"])')
    work.forgelaunch(
        "run", COLD, "--backend=gloo", "--hosts=node01:4,node02:4", "--include=node02:1,3", script, on=lab.on("login")
    ).ends(0)
    assert work.notes("gpus") == {0: "1,3", 1: "1,3"}


@pytest.mark.long
def test_the_first_failure_stops_every_node(work, make_lab):
    lab = make_lab(2)
    script = work.script("RANK == 3 and 1 / 0\nstep() if RANK else time.sleep(999)", join=True)
    launch = work.forgelaunch("run", "--hosts=node01:2,node02:2", script, on=lab.on("login")).ends(1)
    assert launch.blamed == ("error", ["node02"], [3])
    work.await_no_process()


@pytest.mark.long
def test_a_pause_is_no_death_but_a_crashed_host_is_lost(work, make_lab):
    lab = make_lab(2)
    flags = ["--hosts=node01,node02", "--heartbeat-timeout=3"]
    launch = work.forgelaunch("run", *flags, work.script(TRAINS_UNTIL_GO, join=True), on=lab.on("login"))
    work.await_steps(launch, 1)
    launch.send(signal.SIGSTOP)
    work.await_steps(launch, 140)
    launch.send(signal.SIGCONT)
    own = own_processes(work, 1).values()
    for process in own:
        process.suspend()
    launch.sees("no word from node02")
    for process in own:
        process.resume()
    work.await_steps(launch, 40)
    lab.crash("node02")
    assert launch.ends(69).blamed == ("lost", ["node02"], [])
    work.await_no_process()


@pytest.mark.long
def test_a_job_outlasts_a_launcher_that_is_cut_off_and_a_blip_between_its_nodes(work, make_lab):
    lab = make_lab(2)
    script = work.script(TRAINS_UNTIL_GO, join=True)
    launch = work.forgelaunch("run", "--hosts=node01,node02", script, on=lab.on("login"))
    work.await_steps(launch, 1)
    lab.isolate("login")
    launch.sees("no word from node01 and node02")
    work.await_steps(launch, 20)
    lab.do("heal")
    launch.sees(rf"node02 rank 1\] step {work.notes('step')[0]} ")  # each connection resumes in its own time
    lab.isolate("node02")
    launch.sees("no word from node02 for")
    lab.do("heal")
    work.write("go", "")
    assert [each["hosts"] for each in launch.ends(0).report["warnings"]] == [[], ["node02"]]


def test_a_host_that_is_cut_off_is_lost_once_the_job_stands_still(work, make_lab):
    lab = make_lab(2)
    flags = ["--hosts=node01,node02", "--heartbeat-timeout=5", "--shutdown-timeout=1"]
    launch = work.forgelaunch("run", *flags, work.script(TRAINS_UNTIL_GO, join=True), on=lab.on("login"))
    work.await_steps(launch, 1)
    lab.isolate("node02")
    assert launch.ends(69).blamed == ("lost", ["node02"], [])


@pytest.mark.long
def test_logins_that_hang_do_not_keep_the_other_hosts_from_being_tried(work, make_lab):
    lab = make_lab(1)
    work.program(
        "bin/ssh", '#!/bin/sh\ncase "$*" in *-G*stuck*) exit 1;; *stuck*) exec sleep 999;; esac\nexec /usr/bin/ssh "$@"'
    )
    env = {"PATH": f"{work.path}/bin:{work.environ['PATH']}", "FORGELAUNCH_CONNECT_TIMEOUT": "3"}
    flags = ["--quick", "--hosts=stuck[01-32],node01", "--join-timeout=20"]
    fault = work.forgelaunch("probe", *flags, on=lab.on("login"), env=env).ends(69).fault
    assert (len(fault["hosts"]), "node01" in fault["hosts"]) == (32, False)


@pytest.mark.parametrize("how", ["killed", "cut off"])
@pytest.mark.long_after(1)
def test_nodes_end_their_workers_when_the_launcher_is_gone(work, make_lab, how):
    lab = make_lab(2)
    launch = work.forgelaunch(
        "run",
        COLD,
        "--hosts=node01,node02",
        work.script(IDLE),
        on=lab.on("login"),
        env={"FORGELAUNCH_ORPHAN_TIMEOUT": "6"},
    )
    work.await_notes(launch, "up", 2)
    if how == "killed":
        launch.send(signal.SIGKILL)
    else:
        lab.isolate("login")
        assert launch.ends(69).blamed == ("launcher", [], [])
    work.await_no_process()


@pytest.mark.long
def test_when_all_ranks_wait_alike_the_links_are_checked(work, make_lab):
    lab = make_lab(3)
    script = work.script('note("up")\nwhile True: step(); time.sleep(0.01)', join=True)
    launch = work.forgelaunch("run", "--hosts=node[01-03]", "--hang-timeout=4", script, on=lab.on("login"))
    work.await_notes(launch, "up", 3)
    lab.do("cut", "node02", "node03")
    assert launch.ends(124).blamed == ("link", ["node02", "node03"], [])


@pytest.mark.long
def test_spares_replace_a_host_that_fails_the_gate_and_the_lost_first_host(work, make_lab):
    lab = make_lab(4)
    options = ["--steps=40", "--save-every=10"]
    work.run(2, EXAMPLE, *options, "--checkpoint=calm.pt").ends(0)
    work.sabotage("os.uname().nodename == 'node02'", "os.abort()")
    script = work.script("""
        import runpy
        from torch.optim.optimizer import register_optimizer_step_post_hook
        def after_step(optimizer, *_):
            if (ATTEMPT, int(next(iter(optimizer.state.values()))["step"])) == (0, 25):
                note("midway")
                time.sleep(999)
        register_optimizer_step_post_hook(after_step)
        example = runpy.run_path(sys.argv.pop(1), run_name="__main__")
    """)
    launch = work.forgelaunch(
        "run",
        "--hosts=node[01-04]",
        "--spares=2",
        script,
        EXAMPLE,
        *options,
        "--checkpoint=upset.pt",
        on=lab.on("login"),
    )
    work.await_notes(launch, "midway", 2)
    lab.crash("node01")
    attempts = launch.ends(0).report["attempts"]
    assert [each["hosts"] for each in attempts] == [["node01", "node02"], ["node01", "node03"], ["node04", "node03"]]
    calm, upset = (torch.load(work.path / name)["model"] for name in ("calm.pt", "upset.pt"))
    assert all(torch.equal(calm[name], upset[name]) for name in calm)


@pytest.mark.long
def test_a_spare_takes_the_size_of_the_host_it_replaces_and_its_own_loss_is_told(work, make_lab):
    lab = make_lab(3)
    script = work.script('note(f"size{ATTEMPT}", os.environ["WORLD_SIZE"]); ATTEMPT or time.sleep(999)')
    launch = work.forgelaunch(
        "run", COLD, "--hosts=node01:1,node02:2,node03:2", "--spares=2", script, on=lab.on("login")
    )
    work.await_notes(launch, "size0", 1)
    lab.crash("node02")
    launch.sees("node02 was lost")
    lab.crash("node01")
    assert (launch.ends(0).report["attempts"][-1]["hosts"], work.notes("size1")) == (["node03"], {0: "1"})


def test_a_spare_that_is_too_small_never_shrinks_the_job(work, make_lab):
    lab = make_lab(1)
    launch = work.forgelaunch(
        "run", COLD, "--hosts=node09:2,node01:1", "--spares=1", work.script(""), on=lab.on("login")
    )
    assert "No spare can run the 2 workers of node09" in launch.ends(69).err


@pytest.mark.parametrize("feed", ["cat data | {}", "{} <data"])
@pytest.mark.long
def test_piped_input_reaches_a_remote_rank_0_whole_and_is_left_if_that_reads_none(work, make_lab, feed):
    (work.path / "data").write_bytes(data := os.urandom(3 << 20))
    script = work.script('sys.argv[1] == "reads" and open("got", "wb").write(sys.stdin.buffer.read())')
    both = "; ".join(f"forgelaunch run --hosts=node01:1 --no-health {script} {each}" for each in ("idles", "reads"))
    work.spawn(*make_lab(1).on("login"), "sh", "-c", feed.format(f"({both})")).ends(0)
    assert (work.path / "got").read_bytes() == data


@pytest.mark.long
def test_a_breakpoint_works_on_another_host(work, make_lab):
    script = work.script("secret = 6 * 7\nif RANK == 1: breakpoint()\nnote('went on')")
    with open(work.path / work.write("typed", "p secret + 1000\nc\n")) as typed:
        flags = ["--hosts=node01:1,node02:1", "--debug-rank=1", "--no-health", COLD]
        launch = work.forgelaunch("run", *flags, script, on=make_lab(2).on("login"), stdin=typed).ends(0)
    assert ("\n(Pdb) 1042" in launch.out, len(work.notes("went on"))) == (True, 2)
