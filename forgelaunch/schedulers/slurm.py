"""SLURM, through srun and scontrol."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace

from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.hosts import nodelist
from forgelaunch.linux import NOTICE_SIGNALS
from forgelaunch.schedulers import slurm_environment, slurm_gpus, slurm_place
from forgelaunch.schedulers.protocol import NodeStart, Sharing, StartCommand, StartErrors, Step
from forgelaunch.schedulers.slurm_place import Place
from forgelaunch.subprocesses import output_of
from forgelaunch.text import count, last_lines

_SCONTROL_S = 20
# srun takes both sets as options, and they describe the step that the batch script meant, not ours. The script is
# given the first set back, since it says what the job has.
_RESOURCES = re.compile(r"SLURM_(CPUS_PER_\w+|MEM_PER_\w+|[GT]\w+_PER_TASK|GPUS|GPUS_PER_\w+|GRES|HINT|JOB_NAME)")
_LAYOUT = re.compile(
    r"(SLURM|SRUN)_(NTASKS.*|NPROCS|CPUS_PER_TASK|(CPU|GPU|MEM|TRES)_BIND.*|DISTRIBUTION|HOSTFILE|LABELIO|EXPORT_ENV"
    r"|EXACT|STD(IN|OUT|ERR)MODE|INPUT|OUTPUT|ERROR|PTY_.*|KILL_BAD_EXIT|WAIT)"
)
_NOT_LAUNCHED = re.compile(r"failed on node (\S+?): (.*)")
_NOT_CREATED = re.compile(r"Unable to create step for job \S+ (.*)")
_TASK_ENDED = re.compile(r"error: (\S+): tasks? [\d,-]+: ")


def detect(environ: Mapping[str, str]) -> "Slurm | None":
    return Slurm(environ) if "SLURM_JOB_ID" in environ or "SLURM_STEP_ID" in environ else None


class Slurm:
    start_program = "srun"
    daemon_port = 6818

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.job_id = slurm_environment.job_id(environ)
        self.task_job_id = environ.get("SLURM_JOB_ID", "")
        self._place = slurm_place.decide(environ, slurm_place.observe(environ))
        self.node_name = "" if self._place is Place.OUTSIDE else environ.get("SLURMD_NODENAME", "")
        self.in_step = self._place is Place.TASK
        self.in_batch_script = self._place is Place.BATCH_SCRIPT
        requeues = environ.get("SLURM_RESTART_COUNT", "")
        self.requeues = int(requeues) if requeues.isdecimal() else 0

    def hosts(self, *, required: bool = True) -> list[str]:
        if not required and slurm_environment.is_heterogeneous(self._environ):
            return []
        return slurm_environment.allocation(self._environ)

    def step(self) -> Step:
        return slurm_environment.step(self._environ)

    async def node_start(
        self, hosts: Sequence[str], flags: Sequence[str], program: Sequence[str], sharing: Sharing
    ) -> NodeStart:
        _, shown = await _scontrol("--details", "show", "job", self.job_id)
        grant, arguments = slurm_gpus.read_grant(shown), [*flags, *program]
        gpus, warning = grant.gpus, None
        if slurm_gpus.chooses_gpus(flags):
            commands = [_srun(hosts, [slurm_gpus.OVERLAP, *arguments])]
        elif grant.gpus:
            commands = await self._claiming(grant, hosts, arguments)
        else:
            whole_job = len(hosts) == len(self.hosts(required=False))
            claim = slurm_gpus.claim_by_variables(self._environ) if whole_job else [slurm_gpus.OVERLAP]
            commands = [_srun(hosts, [*claim, *arguments])]
            gpus = {self.node_name: slurm_environment.gpu_count(self._environ.get("SLURM_GPUS_ON_NODE", ""))}
            summary = f"scontrol does not say which GPUs the job has, so some may go unused: {last_lines(shown, 1)}"
            warning = Fault(FaultKind.GPU, summary[:300], "Compare the number of ranks with what you asked for.")
        if any(gpus.values()) and self._place is not Place.PTY_SHELL:  # that shell's own step holds them
            commands = [replace(each, words=slurm_gpus.with_sharing(each.words, sharing)) for each in commands]
        restored = {name: value for name, value in self._environ.items() if _RESOURCES.fullmatch(name)}
        kept = {name: value for name, value in self._environ.items() if not _LAYOUT.fullmatch(name)}
        return NodeStart(
            commands=commands,
            variables={name: value for name, value in kept.items() if name not in restored},
            restored=restored,
            gpus=gpus,
            gpus_are_claimed=not slurm_gpus.chooses_gpus(flags),
            warning=warning,
        )

    def start_errors(self, text: str) -> StartErrors:
        next_try = None
        if refused := _NOT_CREATED.search(text):
            next_try = Sharing.SHARE if "busy" in refused[1] else Sharing.WAIT
        return StartErrors(
            next_try=next_try,
            unlaunched=dict(_NOT_LAUNCHED.findall(text)),
            exited=frozenset(name for names in _TASK_ENDED.findall(text) for name in nodelist.expand(names)),
            notice=next((each for each in NOTICE_SIGNALS if f": {signal.strsignal(each)}" in text), 0),
        )

    async def open_ports(self) -> tuple[int, int] | None:
        """A login node's firewall may let only srun's ports through."""
        if self._place is not Place.OUTSIDE:
            return None
        _, shown = await _scontrol("show", "config")
        found = re.search(r"^SrunPortRange\s*=\s*([1-9]\d*)-(\d+)", shown, re.M)
        return (int(found[1]), int(found[2])) if found else None

    async def address_of(self, host: str) -> str:
        _, shown = await _scontrol("show", "node", host)
        found = re.search(r"\bNodeAddr=(\S+)", shown)
        return found[1] if found else ""

    async def is_out_of_time(self) -> bool:
        """scancel and the time limit both send SIGTERM. Only the clock tells them apart."""
        shown = await self._show()
        used, limit = (_seconds(shown.get(key, "")) for key in ("RunTime", "TimeLimit"))
        return shown.get("JobState") == "TIMEOUT" or shown.get("Reason") == "TimeLimit" or 0 < limit <= used

    async def unused_gpus_warning(self) -> Fault | None:
        environ, hosts = self._environ, self.hosts(required=False)
        if self._place not in (Place.TASK, Place.PTY_SHELL) or slurm_environment.step_hosts(environ) != hosts:
            return None
        # The batch script's list reaches every task, and needs no scontrol. It is true of the first host.
        if hosts[:1] == [self.node_name] and (listed := environ.get("SLURM_JOB_GPUS")):
            granted = len(listed.split(","))
        else:
            _, shown = await _scontrol("--details", "show", "job", self.job_id)
            granted = slurm_gpus.read_grant(shown).gpus.get(self.node_name, 0)
        if (used := slurm_environment.gpu_count(environ.get("SLURM_GPUS_ON_NODE", ""))) >= granted:
            return None
        summary = f"The job has {count(granted, 'GPU')} on {self.node_name}, and this step has {used} of them."
        return Fault(FaultKind.GPU, summary, "To use them all, call forgelaunch without srun.")

    async def requeue_warning(self) -> Fault | None:
        code, said = await _scontrol("--oneliner", "show", "job", self.job_id)
        shown = _fields(said)
        if code:
            why = f"scontrol fails here ({last_lines(said, 1)})"
            fix = "It will exit with 75 instead, so follow srun with: [ $? = 75 ] && scontrol requeue $SLURM_JOB_ID"
        elif shown.get("BatchFlag") == "0":
            why, fix = "it is not a batch job", "Submit it with sbatch --requeue."
        elif shown.get("Requeue") == "0":
            why, fix = "SLURM has it as not requeueable", f"Allow it now: scontrol update JobId={self.job_id} Requeue=1"
        else:
            return None
        return Fault(FaultKind.REQUEUE, f"Job {self.job_id} cannot be requeued: {why}.", fix)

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

    async def _claiming(self, grant: slurm_gpus.Grant, hosts: Sequence[str], rest: Sequence[str]) -> list[StartCommand]:
        claim = slurm_gpus.claim(grant, hosts)
        would_wait = slurm_gpus.OVERLAP not in claim and self._place is Place.PTY_SHELL  # for the shell's own step
        is_part_of_uneven_job = len(hosts) == 1 and len(set(grant.gpus.values())) > 1
        if not (would_wait or is_part_of_uneven_job):
            return [_srun(hosts, [*claim, *rest])]
        version = await _major_version()
        return [_srun([host], [*slurm_gpus.claim_on_one_host(grant, host, version), *rest]) for host in hosts]

    async def _show(self) -> dict[str, str]:
        _, text = await _scontrol("--oneliner", "show", "job", self.job_id)
        return _fields(text)


async def has_taken_host_away(environ: Mapping[str, str]) -> bool:
    """For a task's host, as after it was marked down. False if SLURM cannot be asked."""
    # A node reaps all of its children itself, so the status is not known.
    _, said = await _scontrol("--oneliner", "show", "job", environ.get("SLURM_JOB_ID", "0"))
    if not (hosts := _fields(said).get("NodeList")) or not (name := environ.get("SLURMD_NODENAME")):
        return False
    return hosts == "(null)" or name not in nodelist.expand(hosts)


def _srun(hosts: Sequence[str], arguments: Sequence[str]) -> StartCommand:
    words = [
        "srun",
        *(f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", "--ntasks-per-node=1"),
        f"--nodelist={nodelist.compress(hosts)}",
        *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=all", "--job-name=forgelaunch"),
        # One node's end must not end the step: what follows from it is the coordinator's decision.
        *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
        *arguments,
    ]
    return StartCommand(hosts, words)


async def _major_version() -> int:
    _, said = await _scontrol("--version")
    found = re.search(r"\d+", said)
    return int(found[0]) if found else 0


def _fields(shown: str) -> dict[str, str]:
    """The first value of each, since a comment or a command can hold anything."""
    return dict(reversed(re.findall(r"(\w+)=(\S*)", shown)))


async def _scontrol(*words: str) -> tuple[int, str]:
    return await output_of("scontrol", *words, seconds=_SCONTROL_S)


def _seconds(text: str) -> int:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)
    days, hours, minutes, seconds = map(int, match.groups("0")) if match else (0, 0, 0, 0)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
