"""A job of one host keeps its own ports to itself, and its script can still reach other hosts."""

import sys

WITH_A_PEER = """
import datetime, torch, torch.distributed as dist
store = dist.TCPStore("node02", 29777, 2, is_master=sys.argv[1] == "0")
group, values = dist.ProcessGroupGloo(store, int(sys.argv[1]), 2, datetime.timedelta(seconds=60)), torch.ones(1)
group.allreduce([values]).wait()
note(f"sum{sys.argv[1]}", values.item())
await_file("go")
"""


def listening(lab, host):
    """The addresses on which Python listens there."""
    rows = (line.split() for line in lab.run(host, "ss", "-Hltnp").splitlines())
    return {row[3].rpartition(":")[0] for row in rows if "sshd" not in row[5] and "slurm" not in row[5]}


def test_it_listens_on_loopback_and_a_script_may_still_call_the_host_by_name(work, make_lab):
    lab = make_lab(1)
    script = work.script("""
        import torch.distributed as dist
        note("up"); await_file("go")
        os.environ["MASTER_ADDR"] = "node01"
        dist.init_process_group("gloo"); dist.barrier(); dist.destroy_process_group()
    """)
    launch = work.run(2, script, on=lab.on("node01"))
    work.await_notes(launch, "up", 2)
    assert listening(lab, "node01") == {"127.0.0.1"}
    work.write("go", "")
    launch.ends(0)


def test_its_script_makes_a_gloo_group_with_another_host(work, make_lab):
    lab, script = make_lab(2), work.script(WITH_A_PEER)
    for number, host in enumerate(lab.nodes, 1):  # gloo has the smaller address dial, and 10.x is below loopback
        lab.run(host, "ip", "address", "add", f"192.168.77.{number}/24", "dev", "fab0")
        lab.run(host, "sh", "-c", "printf '192.168.77.1 node01\\n192.168.77.2 node02\\n' >/etc/hosts")
    rank = {"RANK": "0", "TORCHELASTIC_RESTART_COUNT": "0"}
    work.spawn(*lab.on("node02"), sys.executable, script, "0", env=rank)
    launch = work.run(1, "--standalone", script, "1", on=lab.on("node01"))
    assert work.await_notes(launch, "sum1", 1) == {0: 2}
    work.write("go", "")
    launch.ends(0)
