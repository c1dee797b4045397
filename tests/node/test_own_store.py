"""Scripts that choose their store's address themselves, or initialise twice."""

import socket

from support import PRELUDE

SUMS = """
values = torch.ones(1)
dist.all_reduce(values)
note("sum", int(values))
"""


def free_port():
    with socket.create_server(("", 0)) as listener:
        return listener.getsockname()[1]


def script(work, body):
    return work.write("train.py", f"{PRELUDE}import torch, torch.distributed as dist\n{body}\n{SUMS}")


def test_a_store_is_opened_at_each_address_that_the_script_sets(work):
    body = f"""
os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "localhost", "{free_port()}"
dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=RANK, world_size=2)
"""
    launch = work.run(2, script(work, body)).ends(0)
    assert (work.notes("sum"), launch.err.count("so one was opened there")) == ({0: 2, 1: 2}, 2)
    assert "leftover" not in [each["kind"] for each in launch.report["warnings"]]
    work.await_no_process()


def test_a_port_that_rank_0_is_yet_to_serve_is_left_to_it(work):
    body = f"""
os.environ["MASTER_PORT"] = "{free_port()}"
if RANK == 0:
    await_file("go")
    store = dist.TCPStore("localhost", int(os.environ["MASTER_PORT"]), is_master=True, wait_for_workers=False)
dist.init_process_group("gloo")
"""
    launch = work.run(2, script(work, body))
    launch.sees("rank 1 found none at")
    work.write("go", "")
    assert "one was opened" not in launch.ends(0).err


def test_localhost_on_several_hosts_is_a_verdict(work, make_lab):
    lab = make_lab(2)
    body = 'os.environ["MASTER_ADDR"] = "localhost"\ndist.init_process_group("gloo")'
    launch = work.forgelaunch(
        "run", "--hosts=node01,node02", "--max-restarts=3", script(work, body), on=lab.on("login")
    )
    assert "the ranks cannot meet" in launch.ends(124).fault["summary"]
    assert (launch.fault["hosts"], len(launch.report["attempts"])) == ([], 1)


def test_stale_keys_in_a_second_init_are_explained(work):
    # gloo has the rank with the smaller address listen. The late one has to be that, so the script tries each in turn.
    body = """
for turn in range(60):
    dist.init_process_group("gloo")
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.5 if RANK == turn % 2 else 0.1)
"""
    launch = work.run(2, script(work, body))
    launch.sees("a second time, and so may read stale keys")
    assert "forgelaunch probe" not in launch.err
