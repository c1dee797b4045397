"""A GPU that fails while the job runs, through the real pynvml and the emulated NVML."""

import json

import pytest
from support import wait_for

pytestmark = pytest.mark.emulated

AILS = """
def ail(line):
    with open("nvml.new", "w") as file:
        file.write(line)
    os.rename("nvml.new", "nvml")
"""


@pytest.fixture(autouse=True)
def driver(work, emulated):
    work.environ["FAKEGPU_NVML"] = str(work.path / work.write("nvml", ""))


def test_a_detached_job_moves_to_a_spare_tells_its_owner_and_the_next_job_keeps_off_that_host(work, make_lab):
    lab = make_lab(3)
    script = work.script(
        AILS
        + """
note("host", os.uname().nodename)
await_file("go")
if os.uname().nodename == "node02":
    ail("host=node02 gpu=0 xid=79")
    raise RuntimeError("CUDA error: unspecified launch failure")
if "--first" in sys.argv and not ATTEMPT:
    time.sleep(999)
"""
    )
    flags = ["--hosts=node[01-03]:1", "--forward-env=LD_PRELOAD", "--forward-env=FAKEGPU_*", "--spares=1"]
    unattended = ["--detach", "--max-restarts=1", "--on-event=tee -a told"]
    work.forgelaunch("run", *flags, *unattended, script, "--first", on=lab.on("login")).ends(0)
    work.write("go", "")
    wait_for(lambda: '"event": "ended"' in (work.path / "told").read_text())
    told = {each["event"]: each for each in map(json.loads, (work.path / "told").read_text().splitlines())}
    assert (told["restart"]["fault"]["kind"], told["restart"]["fault"]["hosts"]) == ("gpu", ["node02"])
    assert "Xid 79" in told["restart"]["text"]
    assert (told["ended"]["exit_code"], work.notes("host")) == (0, {0: "node01", 1: "node03"})
    work.await_no_process()

    again = work.forgelaunch("run", *flags, "--avoid-bad-hosts", script, on=lab.on("login")).ends(0)
    assert [each["hosts"] for each in again.report["attempts"]] == [["node01", "node03"]]


@pytest.mark.parametrize(
    ("before", "during", "code", "kind"),
    [
        ("", "gpu=0 ecc=1", 69, "gpu"),
        ("", "gpu=0 xid=31", 1, "error"),
        ("", "gpu=1 xid=79", 1, "error"),
        ("gpu=0 xid=79 ecc=1", "gpu=0 xid=79 ecc=1", 1, "error"),
    ],
    ids=["a new memory error", "an application's Xid", "another job's GPU", "old events"],
)
def test_a_crash_is_the_hosts_only_on_new_evidence_from_its_hardware(work, before, during, code, kind):
    work.write("nvml", before)
    launch = work.run(1, work.script(AILS + f"ail({during!r}); raise RuntimeError('CUDA error: unknown')"))
    assert launch.ends(code).fault["kind"] == kind
    assert "CUDA error: unknown" in launch.err


def test_an_event_alone_only_warns(work):
    launch = work.run(1, work.script(AILS + 'ail("gpu=0 ecc=1 throttle=32"); await_file("go")'))
    launch.sees("1 new uncorrectable ECC error on GPU 0")
    launch.sees("begun to throttle GPU 0")
    work.write("go", "")
    launch.ends(0)
    assert [each["faults"] for each in json.loads(work.forgelaunch("hosts", "--json").ends(0).out)["hosts"]] == [0]
