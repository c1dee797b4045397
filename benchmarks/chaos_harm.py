"""A healthy job among disturbances that torchrun survives. It must end as if nothing had happened."""

import contextlib
import os
import random
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from benchkit import kill, start
from chaos_trial import PATIENCE_S, Trial, describe, weights

STEPS = 40
_SECONDS = (2, 5, 12, 18)
_BLIP_AT_START_S = 4
_QUESTIONS = ("status", "status --stacks", "status --list", "logs --follow", "logs --rank=1 --timestamps", "hosts")
_BROKEN_COMMANDS = ("false", "yes", "sleep 999", "no-such-hook")


def pause(trial: Trial, draw: random.Random) -> str:
    """Of any one process of the job's."""
    seconds, processes = draw.choice(_SECONDS), trial.processes()
    with contextlib.suppress(IndexError, psutil.NoSuchProcess):
        victim = draw.choice(processes)
        name = describe(victim)
        victim.suspend()
        time.sleep(seconds)
        victim.resume()
        return f"paused {name} for {seconds} s"
    return "paused a process that has ended"


def kill_ours(trial: Trial, draw: random.Random) -> str:
    """Of a process that forgelaunch has added, once the script runs. torchrun and the launcher are the user's own."""
    trial.await_step(0)
    added = re.compile(r"boot\.py template|forgelaunch\.node")  # an ssh has the second in its command too
    with contextlib.suppress(IndexError, psutil.NoSuchProcess):
        victim = draw.choice([each for each in trial.processes() if added.search(" ".join(each.cmdline()))])
        name = describe(victim)
        victim.kill()
        return f"killed {name}"
    return "killed a process that has ended"


def blip(trial: Trial, draw: random.Random) -> str:
    """A link that is down for longer at the start is meant to be named as bad."""
    ends = draw.sample([*trial.lab.nodes, "login"], 2)
    seconds = draw.choice(_SECONDS) if trial.step() >= 0 else draw.uniform(1, _BLIP_AT_START_S)
    trial.lab.do("cut", *ends)
    time.sleep(seconds)
    trial.lab.do("heal")
    return f"cut {' from '.join(ends)} for {seconds:.0f} s"


def stalled_disk(trial: Trial, draw: random.Random) -> str:
    subprocess.run(["fsfreeze", "--freeze", trial.home], check=True)
    try:
        time.sleep(seconds := draw.choice(_SECONDS))
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", trial.home], check=True)
    return f"froze the home for {seconds} s"


def full_disk(trial: Trial, draw: random.Random) -> str:
    """For good. torchrun itself cannot start with a full temp folder."""
    disk = draw.choice([trial.home, trial.temp]) if trial.step() >= 0 else trial.home
    with contextlib.suppress(OSError), open(disk / "filler", "ab", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 20))
    return f"filled the {disk.name}"


def emptied_temp(trial: Trial, draw: random.Random) -> str:
    """Once the script runs, since torchrun too needs its files there to start."""
    trial.await_step(0)
    for path in trial.temp.iterdir():
        shutil.rmtree(path, ignore_errors=True)
    return "emptied the temp folder"


def slow_reader(trial: Trial, draw: random.Random) -> str:
    with trial.reading:
        time.sleep(seconds := draw.choice(_SECONDS))
    return f"read nothing for {seconds} s"


def load(trial: Trial, draw: random.Random) -> str:
    spinners = [start(sys.executable, "-c", "while True: pass") for _ in range(os.cpu_count())]
    time.sleep(seconds := draw.choice(_SECONDS[:2]))
    for each in spinners:
        kill(each)
    return f"kept every core busy for {seconds} s"


def question(trial: Trial, draw: random.Random) -> str:
    asked = trial.ask(*(words := draw.choice(_QUESTIONS)).split())
    if b"Traceback" in asked.stderr:
        raise RuntimeError(f"`{words}` crashed: {asked.stderr.decode()}")
    return f"asked `{words}`"


def run(draw: random.Random, shape: str, expected: list[str]) -> list[str]:
    """What went wrong. What was done is printed."""
    in_lab, keeps_warm = draw.random() < 0.3, draw.random() < 0.25
    kinds = [pause, pause, pause, stalled_disk, full_disk, emptied_temp, slow_reader, load, question, question]
    kinds += [kill_ours] * 4
    chosen = draw.sample(kinds + [blip] * 4 * in_lab, 4)
    flags = ["--keep-warm=1"] * keeps_warm + [f"--on-event={draw.choice(_BROKEN_COMMANDS)}"] * (draw.random() < 0.3)
    webhook = draw.choices(["works", "fails", "hangs"], [8, 1, 1])[0]
    print("on two hosts" if in_lab else "on one host", *flags, f"with a webhook that {webhook}")
    with Trial(2, 1) if in_lab else Trial(0, 2) as trial, ThreadPoolExecutor(len(chosen)) as pool:
        trial.launch([shape, f"--steps={STEPS}"], flags, webhook)
        disturbing = [pool.submit(_disturb, trial, each, random.Random(draw.random())) for each in chosen]
        try:
            trial.launcher.wait(PATIENCE_S)
        finally:
            trial.launcher.kill()
        for each in disturbing:
            print(each.result())
        return _harm(trial, expected)


def _disturb(trial: Trial, disturbance, draw: random.Random) -> str:
    """During the start, the training or the end."""
    step, delay_s = draw.choice([-1, draw.randrange(STEPS), draw.randrange(STEPS), STEPS - 1]), draw.random()
    trial.await_step(step)
    time.sleep(delay_s * (8 if step < 0 else 1.5))
    return f"at step {trial.step()}: {disturbance(trial, draw)}"


def _harm(trial: Trial, expected: list[str]) -> list[str]:
    report = trial.report()
    scripts = sum(each["script_started"] for each in report["attempts"])
    problems = [f"left behind: {each}" for each in trial.leftovers()]
    problems += [f"an error of ours: {each['detail']}" for each in report["warnings"] if each["kind"] == "internal"]
    if trial.launcher.returncode:
        problems.append(f"exit status {trial.launcher.returncode}: {report['fault']}")
    elif scripts != 1:
        problems.append(f"the script was started {scripts} times: {report['attempts'][0]['fault']}")
    elif weights() != expected:
        problems.append("other weights than under torchrun")
    return problems
