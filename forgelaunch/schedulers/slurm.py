"""SLURM, through srun and scontrol."""

import re
import signal
from collections.abc import Mapping, Sequence

from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.hosts import nodelist
from forgelaunch.linux import NOTICE_SIGNALS
from forgelaunch.schedulers import slurm_environment
from forgelaunch.schedulers.protocol import StartCommand, StartErrors, Step
from forgelaunch.subprocesses import output_of

_SCONTROL_S = 20
# srun takes these as options, and they describe the layout that the batch script asked for, not ours.
_LAYOUT = re.compile(
    r"(SLURM|SRUN)_(NTASKS.*|NPROCS|CPUS_PER_(TASK|GPU)|[GT]\w+_PER_TASK|(CPU|GPU|MEM|TRES)_BIND.*|DISTRIBUTION"
    r"|HOSTFILE|LABELIO|EXPORT_ENV|EXACT|STD(IN|OUT|ERR)MODE|GPUS|PTY_.*|KILL_BAD_EXIT|WAIT)"
)
_NOT_LAUNCHED = re.compile(r"failed on node (\S+?): (.*)")
_TASK_ENDED = re.compile(r"error: (\S+): tasks? [\d,-]+: ")


def detect(environ: Mapping[str, str]) -> "Slurm | None":
    return Slurm(environ) if "SLURM_JOB_ID" in environ or slurm_environment.in_step(environ) else None


class Slurm:
    start_program = "srun"
    daemon_port = 6818

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.job_id = slurm_environment.job_id(environ)
        self.task_job_id = environ.get("SLURM_JOB_ID", "")
        self.node_name = environ.get("SLURMD_NODENAME", "")
        self.in_step = slurm_environment.in_step(environ)
        requeues = environ.get("SLURM_RESTART_COUNT", "")
        self.requeues = int(requeues) if requeues.isdecimal() else 0

    def hosts(self, *, required: bool = True) -> list[str]:
        if not required and slurm_environment.is_heterogeneous(self._environ):
            return []
        return slurm_environment.allocation(self._environ)

    def step(self) -> Step:
        return slurm_environment.step(self._environ)

    async def start_command(self, hosts: Sequence[str], folder: str, program: Sequence[str]) -> StartCommand:
        gpus = await self._gpus_to_claim(hosts)
        words = [
            "srun",
            *(f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", "--ntasks-per-node=1"),
            f"--nodelist={nodelist.compress(hosts)}",
            # Given both of these, SLURM 22.05 hands out too few GPUs.
            f"--gpus={gpus}" if gpus else "--overlap",
            *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=all", "--job-name=forgelaunch"),
            # One node's end must not end the step: what follows from it is the coordinator's decision.
            *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
            f"--chdir={folder}",
            *program,
        ]
        variables = {name: value for name, value in self._environ.items() if not _LAYOUT.fullmatch(name)}
        return StartCommand(words, variables)

    def start_errors(self, text: str) -> StartErrors:
        return StartErrors(
            unlaunched=dict(_NOT_LAUNCHED.findall(text)),
            exited=frozenset(name for names in _TASK_ENDED.findall(text) for name in nodelist.expand(names)),
            notice=next((each for each in NOTICE_SIGNALS if f": {signal.strsignal(each)}" in text), 0),
        )

    async def is_out_of_time(self) -> bool:
        """scancel and the time limit both send SIGTERM. Only the clock tells them apart."""
        shown = await self._show()
        used, limit = (_seconds(shown.get(key, "")) for key in ("RunTime", "TimeLimit"))
        return shown.get("JobState") == "TIMEOUT" or shown.get("Reason") == "TimeLimit" or 0 < limit <= used

    async def requeue(self, exclude: Sequence[str]) -> Fault | None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # for scontrol too
        earlier = (await self._show()).get("ExcNodeList", "(null)") if exclude else "(null)"
        code, said = await _scontrol("requeue", self.job_id)
        if exclude and not code:  # only a pending job can be given hosts to avoid
            hosts = nodelist.compress([*([] if earlier == "(null)" else nodelist.expand(earlier)), *exclude])
            code, said = await _scontrol("update", f"JobId={self.job_id}", f"ExcNodeList={hosts}")
        if not code:
            return None
        summary = f"scontrol failed for job {self.job_id}: {said}"
        return Fault(FaultKind.REQUEUE, summary, "Submit it with sbatch --requeue.")

    async def _gpus_to_claim(self, hosts: Sequence[str]) -> int:
        """A step inherits GPUs that were asked for by the node. Those asked for by task or by job must be claimed."""
        if not any(name in self._environ for name in ("SLURM_GPUS", "SLURM_GPUS_PER_TASK")):
            return 0
        _, shown = await _scontrol("--details", "show", "job", self.job_id)
        granted = slurm_environment.granted_gpus(shown)
        return sum(granted.get(host, 0) for host in hosts)

    async def _show(self) -> dict[str, str]:
        _, text = await _scontrol("--oneliner", "show", "job", self.job_id)
        return dict(reversed(re.findall(r"(\w+)=(\S*)", text)))


async def _scontrol(*words: str) -> tuple[int, str]:
    return await output_of("scontrol", *words, seconds=_SCONTROL_S)


def _seconds(text: str) -> int:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)
    days, hours, minutes, seconds = map(int, match.groups("0")) if match else (0, 0, 0, 0)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
