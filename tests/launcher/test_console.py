"""The console and the logs."""

import json
import os
import pty
import re
import subprocess
import threading
from pathlib import Path

import pytest
from support import FORGELAUNCH, wait_for


class Terminal:
    def __init__(self):
        self.master, self.slave = pty.openpty()
        self.streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        self.screen = b""
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        while True:
            self.screen += os.read(self.master, 65536)

    def shows(self, text):
        wait_for(lambda: text in self.screen, lambda: f"{text} in {self.screen}")


def logs(launch):
    return Path(launch.report["run_dir"]) / "attempt-0"


def test_rank_0_passes_unchanged_and_other_ranks_lines_stay_whole(work):
    script = work.script("""
        note("up")
        await_file("go")
        for number in range(3000):
            print("line", RANK, number)
        if RANK:
            os.write(1, b"no newline \\xff")
        else:
            await_file("done.1"), await_file("done.2")
        note("done")
    """)
    launch = work.run(3, script)
    work.await_notes(launch, "up", 3)
    work.write("go", "")
    lines = launch.ends(0).raw.splitlines()
    for rank in range(3):
        tag = rb"\[\S+ rank %d\] " % rank if rank else b""
        own = [line.split()[-1] for line in lines if re.fullmatch(tag + rb"line %d \d+" % rank, line)]
        assert own == [b"%d" % number for number in range(3000)]
    assert sum(line.endswith(b"] no newline \xff") for line in lines) == 2
    assert (logs(launch) / "rank-2.log").read_bytes().endswith(b"line 2 2999\nno newline \xff")


@pytest.mark.parametrize(("console", "copies"), [("rank0", 1), ("raw", 2)])
def test_console_modes(work, console, copies):
    launch = work.run(2, "--console", console, work.script("os.write(1, bytes(range(256)))")).ends(0)
    assert launch.raw == bytes(range(256)) * copies
    assert (logs(launch) / "rank-1.log").read_bytes() == bytes(range(256))


@pytest.mark.fresh("template")
def test_redirected_streams_end_up_in_the_runs_folder(work):
    launch = work.run(1, "--redirects=1", work.script('print("kept"); assert sys.stdout.tell() == 5')).ends(0)
    assert [path.read_text() for path in logs(launch).glob("torchrun/**/stdout.log")] == ["kept\n"]


def test_a_huge_line_is_relayed_and_its_log_is_capped(work):
    script = work.script('sys.stdout.write("x" * 30_000_000 + "end")')
    launch = work.run(2, script, env={"FORGELAUNCH_LOG_LIMIT_MB": "1"}).ends(0)
    assert re.sub(rb"\[\S+ rank 1\] ", b"", launch.raw).count(b"x") == 60_000_000
    assert sum(path.stat().st_size for path in logs(launch).glob("rank-1.log*")) <= 1 << 20
    assert (logs(launch) / "rank-1.log").read_bytes().endswith(b"end")


@pytest.mark.parametrize("flags", [[], ["--redirects=3"]])
def test_a_closed_pipe_and_a_full_disk_cost_only_the_output(work, root, flags):
    script = work.script('print("x" * 1_000_000); print("y" * 1_000_000, file=sys.stderr); note("done")')
    shell = 'mount -t tmpfs -o size=16k tmpfs home && set -o pipefail && "$@" 2>/dev/full | true'
    launch = work.spawn(
        "unshare", "--mount", "bash", "-c", shell, "-", FORGELAUNCH, "run", "--nproc-per-node=2", *flags, script
    ).ends(0)
    assert len(work.notes("done")) == 2
    assert {each["kind"] for each in launch.report["warnings"]} == {"logs"}
    if flags:
        kept = Path(work.environ["TMPDIR"]).glob("**/std*.log")
        assert [each.stat().st_size for each in kept] == [1_000_001] * 4


def test_large_redirected_streams_stay_where_torchrun_has_them(work):
    launch = work.run(1, "--redirects=1", work.script("os.ftruncate(1, 5 << 30)")).ends(0)
    (kept,) = Path(launch.report["warnings"][0]["summary"].split()[-1]).glob("**/stdout.log")
    assert kept.stat().st_size == 5 << 30


def test_the_verdict_is_stored_though_the_disk_has_filled_up(work, root):
    script = work.script("os.system('cat /dev/zero >home/filler'); print('x' * 100_000)")
    shell = 'mount -t tmpfs -o size=2m tmpfs home && "$0" run "$1" >/dev/null && "$0" status --json'
    assert json.loads(work.spawn("unshare", "--mount", "bash", "-c", shell, FORGELAUNCH, script).ends(0).out)["ended"]


def test_a_detached_run_reads_what_is_piped_in(work):
    script = work.script("await_file('go'); note('read', len(sys.stdin.read()))")
    launch = work.spawn("bash", "-c", 'head -c 1000000 /dev/zero | "$0" run --detach "$1"', FORGELAUNCH, script)
    launch.sees("is still being piped in")
    work.write("go", "")
    launch.ends(0)
    work.await_no_process()
    assert work.notes("read") == {0: 1_000_000}


def test_a_reader_that_stalls_does_not_keep_a_signal_from_the_workers(work):
    script = work.script("""
        signal.signal(signal.SIGTERM, lambda *_: (os.write(1, b"y" * 2_000_000), note("saved"), os._exit(0)))
        note("up")
        while True:
            os.write(1, b"x" * 1000 + b"\\n")
    """)
    launch = work.run(2, script, stdout=subprocess.PIPE)
    work.await_notes(launch, "up", 2)
    launch.send(15)
    launch.ends(143)
    assert len(work.notes("saved")) == 2


@pytest.mark.parametrize(("rank", "hosts"), [(0, 0), (1, 0), (1, 2)])
def test_on_a_terminal_each_rank_has_one_and_a_breakpoint_works(work, make_lab, rank, hosts):
    script = work.script("""
        note("tty", [os.isatty(1), os.isatty(2), os.get_terminal_size().lines >= 0])
        RANK or print("10%", end="\\r", file=sys.stderr)
        if RANK == int(sys.argv[1]):
            secret = 6 * 7
            breakpoint()
            print("after")
    """)
    terminal = Terminal()
    where = {"on": make_lab(hosts).on("login")} if hosts else {}
    flags = ["--hosts=node01,node02"] if hosts else []
    launch = work.run(
        2 - bool(hosts), *flags, script, str(rank), env={"NO_COLOR": "1", "TERM": "dumb"}, **where, **terminal.streams
    )
    terminal.shows(b"(Pdb) ")
    os.write(terminal.master, b"p secret + 1000\n")
    terminal.shows(b"1042")
    os.write(terminal.master, b"c\n")
    launch.ends(0)
    terminal.shows(b"after\r\n")
    assert work.notes("tty") == {0: [True] * 3, 1: [True] * 3}
    assert launch.report["warnings"] == []
    assert b"10%\r" in terminal.screen
    assert b"\x1b" not in terminal.screen


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_is_for_terminals_without_no_color(work, no_color):
    terminal = Terminal()
    work.forgelaunch("probe", "--quick", env={"NO_COLOR": no_color, "TERM": "xterm"}, **terminal.streams).ends(0)
    terminal.shows(b"warnings")
    assert (b"\x1b" in terminal.screen) == (not no_color)


def test_a_long_path_in_the_verdict_is_not_broken_on_a_narrow_terminal(work):
    terminal, script = Terminal(), work.script("1 / 0", "deep " * 20 + "/train.py")
    work.run(1, script, env={"NO_COLOR": "1", "COLUMNS": "80"}, **terminal.streams).ends(1)
    terminal.shows(b"attempt-0")
    assert f'File "{work.path / script}", line'.encode() in terminal.screen.rpartition(b"forgelaunch: failed")[2]


def test_a_breakpoint_works_on_a_rank_0_on_another_host(work, make_lab):
    lab, terminal = make_lab(1), Terminal()
    script = work.script('print("got", input("name? ").upper())')
    launch = work.forgelaunch("run", "--hosts=node01", script, on=lab.on("login"), **terminal.streams)
    terminal.shows(b"name? ")
    os.write(terminal.master, b"ada\n")
    terminal.shows(b"got ADA")
    launch.ends(0)


def test_old_runs_are_pruned_but_not_a_folder_that_the_user_chose(work):
    keep = {"FORGELAUNCH_KEEP_RUNS": "2"}
    work.forgelaunch("probe", "--quick", "--run-dir", "mine", env=keep).ends(0)
    ids = [work.forgelaunch("run", "absent.py", env=keep).ends(2).report["run_id"] for _ in range(3)]
    assert sorted(os.listdir(work.path / "home/.local/state/forgelaunch/runs")) == ids[1:]
    assert (work.path / "mine/report.json").exists()


def test_rank_0s_streams_keep_their_order_in_one_file_and_in_its_log_and_other_bars_keep_their_tag(work):
    script = work.script("""
        for number in range(200 * (RANK == 0)):
            print("out", number)
            print("err", number, file=sys.stderr)
        if RANK:
            await_file("done.0")
            os.write(2, b"\\rbar 1/2\\rbar 2/2\\n")
        note("done")
    """)
    launch = work.run(2, "--no-health", script, stderr=subprocess.STDOUT).ends(0)
    in_order = [f"{stream} {number}" for number in range(200) for stream in ("out", "err")]
    assert re.findall(r"^(?:out|err) \d+$", launch.out, re.M) == in_order
    assert (logs(launch) / "rank-0.log").read_text().splitlines() == in_order
    assert " rank 1] bar 2/2\n" in launch.out


def test_another_rank_can_have_the_terminal(work):
    terminal = Terminal()
    script = work.script("""
        if RANK == 1:
            secret = 6 * 7
            breakpoint()
        note("terminal", [os.isatty(0), os.isatty(1)])
    """)
    launch = work.run(2, "--no-health", "--debug-rank=1", script, **terminal.streams)
    terminal.shows(b"\n(Pdb) ")
    os.write(terminal.master, b"p secret + 1000\nc\n")
    terminal.shows(b"1042")
    launch.ends(0)
    assert work.notes("terminal") == {0: [False, True], 1: [True, True]}
    assert "names no rank" in work.run(2, "--no-health", "--debug-rank=2", script).ends(2).err


def test_a_verdict_wraps_between_words_and_the_traceback_follows_the_headline(work):
    terminal = Terminal()
    words = " ".join(f"well-known{number}" for number in range(20))
    script = work.script(f"if RANK: raise ValueError('{words}')\ntime.sleep(999)")
    work.run(2, "--no-health", script, env={"NO_COLOR": "1", "COLUMNS": "80"}, **terminal.streams).ends(1)
    terminal.shows(b"Logs:")
    verdict = terminal.screen.decode().partition("forgelaunch: failed")[2].partition("Logs:")[0]
    assert all(len(line) <= 80 or len(line.split()) == 1 or "File" in line for line in verdict.splitlines())
    assert " ".join(verdict.split()).count(words) >= 2
    assert verdict.count("Traceback") == 1
    assert verdict.index("Traceback") < verdict.index("Bystanders")


def test_a_flood_from_another_rank_does_not_keep_rank_0_from_ending_its_line(work):
    work.customize("from forgelaunch.launcher import console\nconsole._HOLD_S = 999")
    script = work.script("""
        if RANK == 0:
            print("begun", end=" "); await_file("flooded.1"); print("and ended")
        else:
            await_file("go"); print(("x" * 99 + "\\n") * 40_000, end=""); note("flooded")
    """)
    launch = work.run(2, "--no-health", script)
    launch.sees("begun")
    work.write("go", "")
    lines = launch.ends(0).out.splitlines()
    assert (lines[0], len(lines)) == ("begun and ended", 40_001)


def test_a_question_of_another_rank_is_shown(work):
    launch = work.run(2, work.script('print("Overwrite? [y/n] " * RANK, end=""); await_file("go")'))
    launch.sees(r"rank 1\] Overwrite\? \[y/n\] \n")
    work.write("go", "")
    assert launch.ends(0).out.count("Overwrite") == 1
