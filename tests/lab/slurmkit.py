"""Submitting jobs to the lab's SLURM, and waiting for them."""

import json

import pytest
from support import wait_for

ON_BOTH_VERSIONS = pytest.mark.parametrize("version", ["24.11", "22.05"])
WHERE = """
import socket
size, local = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_RANK"])
note("where", [socket.gethostname(), size, local, os.environ.get("CUDA_VISIBLE_DEVICES")])
"""
GLOO = "--backend=gloo"  # the lab's GPUs are only variables


class Slurm:
    def __init__(self, work, lab):
        self.work, self.lab = work, lab
        del work.environ["CUDA_VISIBLE_DEVICES"]
        # Whatever goes through ssh fails.
        work.program("no-ssh/ssh", "#!/bin/false")
        work.environ["PATH"] = f"{work.path}/no-ssh:{work.environ['PATH']}"

    def do(self, *command):
        return self.lab.run("login", *command, env=self.work.environ, cwd=self.work.path).strip()

    def submit(self, *arguments):
        return self.do("sbatch", "--parsable", "--output=job-%j.out", *arguments)

    def batch(self, flags, line):
        return self.submit(*flags, self.work.write("job.sh", f"#!/bin/bash\n{line}\n"))

    def show(self, job):
        return dict(word.partition("=")[::2] for word in self.do("scontrol", "-o", "show", "job", job).split())

    def output(self):
        return "".join(path.read_text() for path in self.work.path.glob("job-*.out"))

    def until(self, condition):
        return wait_for(
            condition, lambda: "\n".join(["a job:", self.output(), self.do("squeue"), self.do("sinfo", "-R")])
        )

    def ends(self, job, state="COMPLETED"):
        self.until(lambda: self.show(job)["JobState"] not in ("PENDING", "RUNNING", "COMPLETING"))
        assert self.show(job)["JobState"] == state, self.output()

    def report(self, job):
        status = self.work.forgelaunch("status", job, "--json", on=self.lab.on("login"))
        status.process.wait()
        return json.loads(status.out)

    def workers(self, report="r.json"):
        """By host, from a report that is then removed."""
        path = self.work.path / report
        nodes = json.loads(path.read_text())["nodes"]
        path.unlink()
        return {node["host"]: node["workers"] for node in nodes}
