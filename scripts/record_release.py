"""Keep what a release offers and what it stores, for the tests of compatibility. Needs root, to set a host name.

It runs the given commit from git's history, and writes to tests/compatibility/COMMIT.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).absolute().parents[1] / "benchmarks"))
from benchkit import workspace

ROOT = Path(__file__).resolve().parents[1]
RECORDS = ROOT / "tests/compatibility"
SCRIPT = """\
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
print(f"rank {rank} trains in attempt {attempt}")
dist.all_reduce(torch.ones(1))
if rank and sys.argv[1] == "hung":
    time.sleep(999)
if rank and (sys.argv[1], attempt) in (("failed", 0), ("restarted", 0)):
    raise ValueError("a bad batch")
dist.barrier()
"""
RUNS = {"failed": [], "restarted": ["--max-restarts=1"], "hung": ["--hang-timeout=3"]}


def record(commit: str, here: Path) -> None:
    source, target = here / "source", RECORDS / commit
    source.mkdir()
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    os.environ["PYTHONPATH"] = str(source)

    def python(*words: object) -> str:
        named = ["unshare", "--uts", "sh", "-c", 'hostname localhost; exec "$@"', "-"]
        text = subprocess.run([*named, sys.executable, *words], stdout=subprocess.PIPE, text=True).stdout
        return without_own_paths(text)

    def without_own_paths(text: str) -> str:
        for own, plain in (
            (source, "/opt/env"),
            (here, "/home/user"),
            (sys.prefix, "/opt/env"),
            (sys.base_prefix, "/usr"),
        ):
            text = text.replace(str(own), plain)
        return text

    Path("train.py").write_text(SCRIPT)
    for name, flags in RUNS.items():
        python("-m", "forgelaunch", "run", "--nproc-per-node=2", *flags, "train.py", name)
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree("forgelaunch/runs", target / "runs")
    for path in (path for path in target.rglob("*") if path.is_file() and path.parent.name != "times-1"):
        path.write_text(without_own_paths(path.read_text()))
    (target / "probe.json").write_text(python("-m", "forgelaunch", "probe", "--json"))
    (target / "interface.json").write_text(python(RECORDS / "interface.py"))
    for path in (source / "configs").glob("*.toml"):
        shutil.copy(path, target)
        shown = json.loads(python("-m", "forgelaunch", "config", "--json", f"--config={path}"))
        values = {key: each["value"] for key, each in shown.items() if each["source"] != "default"}
        (target / f"{path.stem}.values.json").write_text(json.dumps(values, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    with workspace() as folder:
        record(parser.parse_args().commit, folder)
