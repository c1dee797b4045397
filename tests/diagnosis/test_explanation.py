"""`forgelaunch explain`, on the logs that benchmarks/bench_explain.py has recorded under stock torchrun."""

import codecs
import gzip
import json
import re

import pytest
from bench_explain import recorded
from hypothesis import given
from hypothesis import strategies as st
from support import BIN

from forgelaunch.diagnosis.explanation import explain
from forgelaunch.diagnosis.torchrun_log import TorchrunLog

LOGS = recorded()
# Every rank waits there, or the one that notices is not the odd one.
SHOW_NO_CULPRIT = re.compile(r"gloo.*: (resize|skip)$|skips a send|wedged in a|nccl-2.11.*wedged")
RAISES = LOGS["gloo-2.13.0: an exception"]["files"]["node0.out"]
DRESSINGS = {
    "srun": lambda node, line: f"{node:2}: {line}",
    "kubectl": lambda node, line: f"[pod/train-{node}/main] 2026-01-02T03:04:05.123456789Z {line}",
    "a container's file": lambda node, line: f"2026-01-02T03:04:05.1+01:00 stderr F {line}",
    "pdsh": lambda node, line: f"node0{node}: {line}",
    "copied from a terminal": lambda node, line: line.ljust(200),
    "colours and CRLF": lambda node, line: "".join(f"\x1b[1;31m{word}\x1b[0m" for word in re.split("( )", line)) + "\r",
}


def verdict(*texts):
    log = TorchrunLog()
    for number, text in enumerate(texts):
        log.read([text], f"node{number}")
    return explain(log)


def consoles(log):
    return [text for name, text in sorted(log["files"].items()) if name.endswith(".out")]


@pytest.mark.parametrize("name", LOGS)
def test_the_culprit_is_named_wherever_the_log_shows_one_however_it_is_dressed(name):
    texts, culprits = consoles(LOGS[name]), set(LOGS[name]["culprits"])
    fault = verdict(*texts)
    assert set(fault.ranks) <= culprits
    assert fault.ranks or (SHOW_NO_CULPRIT.search(name) and "forgelaunch run" in fault.fix)
    for dress in DRESSINGS.values():
        dressed = ["".join(dress(node, line) + "\n" for line in text.splitlines()) for node, text in enumerate(texts)]
        assert verdict(*dressed) == fault
        assert verdict("".join(dressed)).ranks == fault.ranks


@pytest.mark.parametrize("name", LOGS)
def test_no_bystander_is_named_from_one_nodes_log_or_from_torchruns_summary_alone(name):
    texts = consoles(LOGS[name])
    for part in (*texts, *(text[text.rfind("ChildFailedError") :] for text in texts)):
        assert set(getattr(verdict(part), "ranks", ())) <= set(LOGS[name]["culprits"])


@pytest.mark.parametrize("name", [name for name, log in LOGS.items() if len(log["files"]) > 2])
def test_a_log_dir_names_no_bystander(work, name):
    for path, text in LOGS[name]["files"].items():
        (work.path / path).parent.mkdir(parents=True, exist_ok=True)
        (work.path / path).write_text(text)
    fault = json.loads(work.forgelaunch("explain", "--json", "logs").ends(0).out)["fault"] or {"ranks": []}
    assert set(fault["ranks"]) <= set(LOGS[name]["culprits"])
    assert fault["ranks"] or not re.search("exception|raise|sleeps", name)


@given(st.randoms())
def test_the_ranks_lines_may_be_shuffled_among_each_other(random):
    streams = {}
    for line in RAISES.splitlines(keepends=True):
        streams.setdefault(line[:7] if line.startswith("[rank") else "", []).append(line)
    turns = [key for key, lines in streams.items() if key for _ in lines]
    random.shuffle(turns)
    fault = verdict("".join([*(streams[key].pop(0) for key in turns), *streams[""]]))
    assert (fault.ranks, fault.detail.splitlines()[-1]) == ((2,), "ValueError: bad batch")


@given(st.lists(st.sampled_from(RAISES.splitlines()) | st.text(max_size=30), max_size=60))
def test_any_scraps_give_a_verdict_or_none(lines):
    fault = verdict("\n".join(lines))
    assert fault is None or fault.summary


def test_an_error_that_was_only_printed_is_no_failure_and_no_cause():
    caught = 'Traceback (most recent call last):\n  File "data.py", line 7, in read\nOSError: skipped\n'
    assert verdict(caught + "step 1\n") is None
    assert verdict(caught * 300 + RAISES) == verdict(RAISES)


def test_a_traceback_long_before_a_ranks_exit_is_not_said_to_be_its_own():
    caught = 'Traceback (most recent call last):\n  File "train.py", line 7, in <module>\nOSError: skipped\n'
    ending = RAISES[RAISES.rfind("\n", 0, RAISES.index("failed (exitcode")) + 1 :]
    ending = "".join(line for line in ending.splitlines(keepends=True) if not line.startswith("[rank"))
    soon, late = (verdict(caught + "step\n" * steps + ending) for steps in (3, 300))
    assert "raised OSError" in soon.summary
    assert ("exited with status 1" in late.summary, "may have been caught" in late.detail) == (True, True)


def test_torchruns_own_traceback_is_no_workers_even_if_it_was_trimmed():
    trimmed = re.sub(r'(?m)^  File ".*(torch/distributed|bin/torchrun).*\n(    .*\n)*', "", RAISES)
    log = TorchrunLog()
    log.read([trimmed], "pasted")
    assert (list(log.unowned), explain(log)) == ([], verdict(RAISES))


def test_a_log_without_torchruns_summary_may_be_of_a_job_that_went_on():
    assert "may have restarted" in verdict(RAISES[: RAISES.index("ChildFailedError")] + "done\n").summary
    assert "may have restarted" not in verdict(RAISES).summary


def test_slurms_own_reason_is_told():
    line = "slurmstepd: error: *** JOB 7 ON node01 CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT ***\n"
    assert verdict(line).summary == "SLURM has ended the job: time limit."
    assert "node01: task 0: Exited with" in verdict("srun: error: node01: task 0: Exited with exit code 127\n").summary
    killed = consoles(LOGS["gloo-2.13.0: SIGKILL"])[0]
    assert verdict(killed + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n").kind == "oom"


def test_an_error_before_the_process_group_is_found_in_a_real_log(work):
    script = work.script("if RANK == 1: import absent_module\ntime.sleep(999)", torch=False)
    work.write("job.log", work.spawn(BIN / "torchrun", "--standalone", "--nproc-per-node=3", script).ends(1).err)
    with open(work.path / "job.log") as log:
        said = work.forgelaunch("explain", stdin=log).ends(0).out
    assert re.search(r"Rank 1 .*raised ModuleNotFoundError", said)


def test_files_as_people_save_them_and_those_that_are_missing(work):
    saved = {
        "a.log": RAISES.encode("utf-16"),
        "b.log": codecs.BOM_UTF8 + RAISES.encode(),
        "cr.log": RAISES.replace("\n", "\r").encode(),
        "c.gz": gzip.compress(RAISES.encode()),
    }
    for name, data in saved.items():
        (work.path / name).write_bytes(data)
        assert json.loads(work.forgelaunch("explain", "--json", name).ends(0).out)["fault"]["ranks"] == [2]
    assert "is empty" in work.forgelaunch("explain", work.write("a.log", "")).ends(0).out
    (work.path / "a.log").write_bytes(saved["c.gz"])
    assert "no text in a.log" in work.forgelaunch("explain", "a.log").ends(2).err
    assert "cannot read absent.log" in work.forgelaunch("explain", "absent.log").ends(2).err
