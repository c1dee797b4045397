"""SLURM, through srun and scontrol, and the flags with which a step gets all the GPUs that the job was granted.

What a step inherits depends on how the job asked, and on SLURM's version. The tests run each way on 22.05 and 24.11.
"""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from forgelaunch.host import devices
from forgelaunch.host.devices import slurm_gpu_count
from forgelaunch.linux import NOTICE_SIGNALS
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.settings import nodelist
from forgelaunch.starters import slurm_environment
from forgelaunch.starters.scheduler import JobStep, NodeStart, Sharing, StartCommand, StartErrors
from forgelaunch.starters.slurm_environment import Place
from forgelaunch.text import count, last_lines
from forgelaunch.waiting import output_of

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

OVERLAP = "--overlap"
_GPU_FLAG = re.compile(r"-G|--(gpus|ntasks-per-gpu)|--(gres|tres-per-task)(=.*(gpu|none)|$)")


def detect(environ: Mapping[str, str]) -> "Slurm | None":
    return Slurm(environ) if "SLURM_JOB_ID" in environ or "SLURM_STEP_ID" in environ else None


@dataclass(frozen=True)
class Grant:
    gpus: dict[str, int] = field(default_factory=dict)
    """By host."""
    per_node: tuple[str, ...] = ()
    """What the job asked for on each node, as --gres spells it."""


class Slurm:
    start_program = "srun"
    daemon_port = 6818

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.job_id = slurm_environment.job_id(environ)
        self.task_job_id = environ.get("SLURM_JOB_ID", "")
        self._place = slurm_environment.decide_place(environ, slurm_environment.observe_task(environ))
        self.node_name = "" if self._place is Place.OUTSIDE else environ.get("SLURMD_NODENAME", "")
        self.in_step = self._place is Place.TASK
        self.in_batch_script = self._place is Place.BATCH_SCRIPT
        requeues = environ.get("SLURM_RESTART_COUNT", "")
        self.requeues = int(requeues) if requeues.isdecimal() else 0

    def hosts(self, *, required: bool = True) -> list[str]:
        if not required and slurm_environment.is_heterogeneous(self._environ):
            return []
        return slurm_environment.allocation(self._environ)

    def step(self) -> JobStep:
        return slurm_environment.step(self._environ)

    async def node_start(
        self, hosts: Sequence[str], flags: Sequence[str], program: Sequence[str], sharing: Sharing
    ) -> NodeStart:
        _, shown = await _scontrol("--details", "show", "job", self.job_id)
        grant, arguments = read_grant(shown), [*flags, *program]
        gpus, warning = grant.gpus, None
        if chooses_gpus(flags):
            commands = [_srun(hosts, [OVERLAP, *arguments])]
        elif grant.gpus:
            commands = await self._claiming(grant, hosts, arguments)
        else:
            whole_job = len(hosts) == len(self.hosts(required=False))
            claim = claim_by_variables(self._environ) if whole_job else [OVERLAP]
            commands = [_srun(hosts, [*claim, *arguments])]
            gpus = {self.node_name: devices.slurm_gpu_count(self._environ.get("SLURM_GPUS_ON_NODE", ""))}
            summary = f"scontrol does not say which GPUs the job has, so some may go unused: {last_lines(shown, 1)}"
            warning = Fault(FaultKind.GPU, summary[:300], "Compare the number of ranks with what you asked for.")
        if any(gpus.values()) and self._place is not Place.PTY_SHELL:  # that shell's own step holds them
            commands = [replace(each, words=with_sharing(each.words, sharing)) for each in commands]
        restored = {name: value for name, value in self._environ.items() if _RESOURCES.fullmatch(name)}
        kept = {name: value for name, value in self._environ.items() if not _LAYOUT.fullmatch(name)}
        return NodeStart(
            commands=commands,
            variables={name: value for name, value in kept.items() if name not in restored},
            restored=restored,
            gpus=gpus,
            gpus_are_claimed=not chooses_gpus(flags),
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
            granted = read_grant(shown).gpus.get(self.node_name, 0)
        if (used := devices.slurm_gpu_count(environ.get("SLURM_GPUS_ON_NODE", ""))) >= granted:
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

    async def _claiming(self, grant: Grant, hosts: Sequence[str], rest: Sequence[str]) -> list[StartCommand]:
        claim = claim_gpus(grant, hosts)
        would_wait = OVERLAP not in claim and self._place is Place.PTY_SHELL  # for the shell's own step
        is_part_of_uneven_job = len(hosts) == 1 and len(set(grant.gpus.values())) > 1
        if not (would_wait or is_part_of_uneven_job):
            return [_srun(hosts, [*claim, *rest])]
        version = await _major_version()
        return [_srun([host], [*claim_on_one_host(grant, host, version), *rest]) for host in hosts]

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


def read_grant(shown: str) -> Grant:
    """From the output of `scontrol --details show job`."""
    gpus: dict[str, int] = {}
    for names, resources in re.findall(r"^\s+Nodes=(\S+) .*GRES=(\S*)", shown, re.M):
        gpus |= dict.fromkeys(nodelist.expand(names), _gpus_among(_items(resources)))
    per_node = re.search(r"^\s+TresPerNode=(\S+)", shown, re.M)
    return Grant(gpus, _items(per_node[1]) if per_node else ())


def claim_gpus(grant: Grant, hosts: Sequence[str]) -> list[str]:
    """The flags for one step on `hosts`. Without --overlap it waits for any other step that holds the GPUs."""
    counts = [grant.gpus.get(host, 0) for host in hosts]
    if set(counts) <= {0, _gpus_among(grant.per_node)}:
        return [OVERLAP]
    if len(set(counts)) == 1:
        # --gres replaces all that the step would have inherited, such as local scratch space.
        others = [item for item in grant.per_node if not _is_gpu(item)]
        return ["--gres=" + ",".join([f"gpu:{counts[0]}", *others]), OVERLAP]
    return [f"--gpus={sum(counts)}"]  # together with --overlap, this hands out too few


def claim_on_one_host(grant: Grant, host: str, major_version: int) -> list[str]:
    """As `claim`, for a job whose hosts differ. There 22.05 refuses a --gres above their average."""
    flags = claim_gpus(grant, [host])
    return [f"--gpus={grant.gpus[host]}", OVERLAP] if major_version < 23 and flags != [OVERLAP] else flags


def claim_by_variables(environ: Mapping[str, str]) -> list[str]:
    """For a step on all of the job's hosts, when scontrol cannot be asked."""
    tasks, tasks_per_gpu = (slurm_gpu_count(environ.get(name, "")) for name in ("SLURM_NTASKS", "SLURM_NTASKS_PER_GPU"))
    per_task = slurm_gpu_count(environ.get("SLURM_GPUS_PER_TASK", ""))
    per_task = per_task or _gpus_among(_items(environ.get("SLURM_TRES_PER_TASK", "")))
    total = slurm_gpu_count(environ.get("SLURM_GPUS", "")) or tasks * per_task
    if not total and tasks_per_gpu:
        total = tasks // tasks_per_gpu
    return [f"--gpus={total}"] if total else [OVERLAP]


def with_sharing(words: Sequence[str], sharing: Sharing) -> list[str]:
    """Before SLURM 26.05.3, --overlap can lose the GPUs of a socket on which the job has no core."""
    ours = {Sharing.GIVE_UP: ["--immediate=1"], Sharing.WAIT: [], Sharing.SHARE: [OVERLAP]}[sharing]
    if OVERLAP not in words:
        return list(words)
    place = words.index(OVERLAP)
    return [*words[:place], *ours, *words[place + 1 :]]


def chooses_gpus(srun_flags: Sequence[str]) -> bool:
    return any(_GPU_FLAG.match(flag) for flag in srun_flags)


def _items(resources: str) -> tuple[str, ...]:
    """Read `gres/gpu=2`, `gres:gpu:2` and `gpu:2(IDX:0,2)` all as `gpu:2`."""
    items = re.sub(r"\(.*?\)", "", resources).replace("=", ":").split(",")
    return tuple(re.sub("^gres[:/]", "", item) for item in items if item)


def _is_gpu(item: str) -> bool:
    return item.partition(":")[0] == "gpu"


def _gpus_among(items: Sequence[str]) -> int:
    return slurm_gpu_count(",".join(filter(_is_gpu, items)))
