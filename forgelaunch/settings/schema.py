"""Every setting, once. The flags, the variables, the keys in files and `forgelaunch config` all come from here."""

import os
import shlex
import sys
from dataclasses import dataclass, field, fields
from typing import Any

from forgelaunch.settings import kinds
from forgelaunch.settings.kinds import SECONDS, SWITCH, Kind, choice, path, text, whole

HOSTS, HEALTH, ENVIRONMENT, START, OUTPUT = "Hosts", "Health", "Environment", "Start", "Output"
ACCELERATE, UNATTENDED = "From accelerate", "Left unattended"
RECOVERY, RENDEZVOUS, TORCHRUN = "Recovery", "Starting nodes yourself", "Passed to torchrun"
CHECKS = (
    *("links", "all-reduce", "arithmetic", "bandwidth", "transport", "mismatch"),
    *("infiniband", "memlock", "open-files", "shm", "cpus", "folder", "space"),
    *("nvml", "gpu-handle", "gpu-count", "gpu-recovery", "row-remap", "ecc", "throttle", "gpu-holders"),
    *("nvlink", "pcie", "fabric", "xid", "training", "memory"),
)


@dataclass(frozen=True)
class Origin:
    """Where a setting's value came from."""

    name: str
    """A flag, `$VARIABLE`, or the path of a file."""
    is_file: bool = False

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Option:
    kind: Kind
    group: str
    help: str
    torchrun: bool = False
    """A flag of torchrun's, which therefore also has a PET_ variable."""
    short: str = ""
    table: bool = False


def _own(default: object, kind: Kind, group: str, help: str) -> Any:
    return field(default=default, metadata={"option": Option(kind, group, help)})


def _table(kind: Kind, group: str, help: str) -> Any:
    return field(default_factory=dict, metadata={"option": Option(kind, group, help, table=True)})


def _torchrun(default: object, kind: Kind, group: str, help: str, short: str = "") -> Any:
    return field(default=default, metadata={"option": Option(kind, group, help, torchrun=True, short=short)})


def _any_text(metavar: str) -> Kind:
    return text(metavar, may_be_empty=True)


@dataclass(frozen=True, kw_only=True)
class Settings:
    hostfile: str | None = _own(None, path("FILE"), HOSTS, "Run on the hosts in this file.")
    hosts: str | None = _own(None, text("LIST"), HOSTS, "Run on these hosts: a:2,b:2 or n[01-04].")
    include: str | None = _own(None, _any_text("LIST"), HOSTS, "Use only these hosts or slots: a@b:0,2.")
    exclude: str | None = _own(None, _any_text("LIST"), HOSTS, "Leave out these hosts or slots.")
    nnodes: tuple[int, int] | None = _torchrun(None, kinds.NODE_RANGE, HOSTS, "How many nodes take part.")
    nproc_per_node: str | None = _torchrun(
        None, kinds.WORKERS, HOSTS, "Workers on each node. Default: one for each GPU."
    )
    standalone: bool = _torchrun(False, SWITCH, HOSTS, "Run on this host alone.")
    avoid_bad_hosts: bool = _own(False, SWITCH, HOSTS, "Prefer the hosts that have no recent fault.")
    history_dir: str | None = _own(None, path("DIR"), HOSTS, "Where the hosts' history is kept, such as a site's.")
    interface: str | None = _own(None, text("X"), HOSTS, "The network: a name, a subnet, NCCL's syntax, or none.")
    interfaces: dict[str, str] = _table(text("HOSTS=X"), HOSTS, "The --interface of a host or a node list.")
    srun_arg: tuple[str, ...] = _own((), kinds.ARGUMENTS, HOSTS, "A further argument for the srun that we call.")
    node_prefix: str | None = _own(None, kinds.COMMAND, HOSTS, "Run each node inside this, such as a container.")
    launcher_port: tuple[int, int] | None = _own(None, kinds.PORT_RANGE, HOSTS, "Where srun's nodes call the launcher.")

    backend: str = _own(
        "auto", choice("auto", "nccl", "gloo"), HEALTH, "The health check's backend; gloo needs no GPU."
    )
    join_timeout: float = _own(300.0, SECONDS, HEALTH, "Seconds for the nodes to arrive.")
    device_timeout: float | None = _own(
        None, SECONDS, HEALTH, "Seconds for a GPU to get ready. If not given, the same as --init-timeout."
    )
    init_timeout: float = _own(180.0, SECONDS, HEALTH, "Seconds for the health check's ranks to connect.")
    health_timeout: float = _own(10.0, SECONDS, HEALTH, "Seconds for the health check's timed all-reduce.")
    no_health: bool = _own(False, SWITCH, HEALTH, "Skip the health check's all-reduce.")
    skip_check: tuple[str, ...] = _own((), choice(*CHECKS, many=True), HEALTH, "Leave out this check.")
    check: tuple[str, ...] = _own(
        (), kinds.PROGRAMS, HEALTH, "Run this on each host before each attempt, with no shell."
    )
    check_timeout: float = _own(60.0, SECONDS, HEALTH, "Seconds for each --check.")
    min_bandwidth: float | None = _own(None, kinds.BANDWIDTH, HEALTH, "Fail a host whose bus bandwidth is lower.")
    connect_timeout: float = _own(6.0, SECONDS, HEALTH, "Seconds for ssh to reach a host.")
    nvml_timeout: float = _own(60.0, SECONDS, HEALTH, "Seconds for the GPU driver to answer.")
    link_timeout: float = _own(2.5, SECONDS, HEALTH, "Seconds without an answer before a link check fails.")
    heartbeat_timeout: float = _own(60.0, SECONDS, HEALTH, "Seconds of silence before a stalled job's host is lost.")
    orphan_timeout: float = _own(1800.0, SECONDS, HEALTH, "Seconds before a node that hears no launcher gives up.")

    env: dict[str, str] = _table(kinds.VARIABLE, ENVIRONMENT, "Set a variable for the workers.")
    ssh_env: str = _own("all", choice("all", "listed"), ENVIRONMENT, "Which variables are sent over ssh.")
    withhold_env: tuple[str, ...] = _own((), text("GLOB", many=True), ENVIRONMENT, "Do not send these over ssh.")
    forward_env: tuple[str, ...] = _own((), text("GLOB", many=True), ENVIRONMENT, "Also send these over ssh.")
    library_path: tuple[str, ...] = _own((), path("DIR", many=True), ENVIRONMENT, "Add to LD_LIBRARY_PATH.")
    python: str | None = _own(None, text("EXE"), ENVIRONMENT, "The workers' interpreter.")

    start: str = _own(
        "auto", choice("auto", "warm", "cold"), START, "A warm start forks the workers from the template."
    )
    preload: tuple[str, ...] = _own((), text("MODULE", many=True), START, "Have the template import this too.")
    keep_warm: float = _own(
        0.0, kinds.SECONDS_OR_ZERO, START, "Keep the template for the next launch, until idle this long."
    )
    compile_cache: str | None = _own(None, path("DIR"), START, "Share torch.compile's work through this folder.")
    module: bool = _torchrun(False, SWITCH, START, "SCRIPT is a module, as for python -m.", "-m")
    no_python: bool = _torchrun(False, SWITCH, START, "SCRIPT is a program to execute.")
    run_path: bool = _torchrun(False, SWITCH, START, "SCRIPT is a Python file, despite --no-python.")

    console: str = _own("tagged", choice("tagged", "rank0", "raw"), OUTPUT, "How other ranks than 0 are shown.")
    debug_rank: int | None = _own(None, whole(0), OUTPUT, "The rank that has the terminal, in place of rank 0.")
    no_performance: bool = _own(False, SWITCH, OUTPUT, "Do not count steps, or look for what slows the job.")
    run_dir: str | None = _own(None, path("DIR"), OUTPUT, "This run's folder, for its logs and report.")
    report: str | None = _own(None, path("FILE"), OUTPUT, "Also write the report here.")
    log_limit_mb: int = _own(32, whole(1), OUTPUT, "The most that one rank's logs may take, in MiB.")
    run_log_limit_mb: int = _own(1024, whole(1), OUTPUT, "The most that one launcher's logs may take, in MiB.")
    keep_runs: int | None = _own(None, whole(1), OUTPUT, "Keep this many ended runs, whatever their age and size.")

    name: str | None = _own(None, kinds.NAME, UNATTENDED, "The run's name, for status, logs and stop.")
    detach: bool = _own(False, SWITCH, UNATTENDED, "Return once the script has started, and go on after logout.")
    on_event: str | None = _own(None, kinds.PROGRAM, UNATTENDED, "Run this with each event as JSON on its input.")
    webhook: str | None = _own(None, kinds.URL, UNATTENDED, "POST each event here, in a form that Slack takes.")
    metrics_file: str | None = _own(None, path("FILE"), UNATTENDED, "Keep Prometheus metrics in this file.")

    max_restarts: int = _torchrun(0, whole(0, 2**31), RECOVERY, "Restarts after failures, for the whole job.")
    give_up_after: int | None = _own(None, whole(1), RECOVERY, "Stop after N attempts in a row that got no further.")
    renew_restarts_after: float | None = _own(None, SECONDS, RECOVERY, "Renew --max-restarts after S healthy seconds.")
    fail_on: tuple[str, ...] = _own((), text("KIND", many=True), RECOVERY, "End the attempt on a warning of this kind.")
    spares: int = _own(0, whole(0), RECOVERY, "Hold the last N hosts back to replace bad ones.")
    hang_timeout: float | str | None = _own(
        None, kinds.SECONDS_OR_AUTO, RECOVERY, "End an attempt that stalls this long; auto learns a limit."
    )
    hang_timeout_floor: float = _own(600.0, SECONDS, RECOVERY, "The least limit that --hang-timeout auto sets.")
    hang_warning: float = _own(120.0, SECONDS, RECOVERY, "Seconds of stall before a warning with stacks.")
    shutdown_timeout: float = _torchrun(30.0, kinds.SECONDS_OR_ZERO, RECOVERY, "Seconds for workers to stop.")
    leave_running: bool = _own(True, SWITCH, RECOVERY, "Whether what a finished script leaves running lives on.")
    signals_to_handle: str | None = _torchrun(None, kinds.SIGNALS, RECOVERY, "Further signals that stop the job.")
    requeue: bool = _own(False, SWITCH, RECOVERY, "Requeue the SLURM job after SIGUSR1 or a bad node.")
    max_requeues: int = _own(10, whole(0), RECOVERY, "How often a job may be requeued.")

    node_rank: int | None = _torchrun(None, whole(0), RENDEZVOUS, "This node's place among the nodes.")
    master_addr: str | None = _torchrun(None, _any_text("HOST"), RENDEZVOUS, "Where node 0 is.")
    master_port: int | None = _torchrun(
        None, whole(0, 65535), RENDEZVOUS, "Node 0's port, and the workers' MASTER_PORT."
    )
    rdzv_backend: str = _torchrun("static", text("NAME"), RENDEZVOUS, "static, c10d, or a plug-in.")
    rdzv_endpoint: str | None = _torchrun(None, _any_text("HOST:PORT"), RENDEZVOUS, "Where the nodes meet.")
    rdzv_id: str | None = _torchrun(None, _any_text("ID"), RENDEZVOUS, "The job's name among its nodes.")
    rdzv_conf: str | None = _torchrun(None, kinds.PAIRS, RENDEZVOUS, "Such as last_call_timeout=5.")
    local_addr: str | None = _torchrun(None, text("HOST"), RENDEZVOUS, "Prefer the interface with this address.")

    config_file: str | None = _own(None, path("FILE"), ACCELERATE, "accelerate's YAML: precision, FSDP, DeepSpeed.")
    num_processes: int | None = _own(None, whole(1), ACCELERATE, "Workers in the whole job.")
    mixed_precision: str | None = _own(None, choice("no", "fp16", "bf16", "fp8"), ACCELERATE, "The precision.")
    accelerate_arg: tuple[str, ...] = _own(
        (), kinds.ARGUMENTS, ACCELERATE, "A further flag of accelerate's, beside its YAML."
    )

    role: str | None = _torchrun(None, text("NAME"), TORCHRUN, "The workers' ROLE_NAME.")
    monitor_interval: float | None = _torchrun(
        None, kinds.SECONDS_OR_ZERO, TORCHRUN, "Seconds between torchrun's looks at its workers."
    )
    start_method: str | None = _torchrun(None, choice("spawn", "fork", "forkserver"), TORCHRUN, "Has no effect.")
    log_dir: str | None = _torchrun(None, path("DIR"), TORCHRUN, "The folder for redirected streams.")
    redirects: str | None = _torchrun(None, kinds.STREAMS, TORCHRUN, "Send streams to files.", "-r")
    tee: str | None = _torchrun(None, kinds.STREAMS, TORCHRUN, "Send streams to files and the console.", "-t")
    log_line_prefix_template: str | None = _torchrun(
        None, _any_text("TEXT"), TORCHRUN, "Put this before --tee's lines."
    )
    local_ranks_filter: str | None = _torchrun(
        None,
        kinds.matching("RANKS", "local ranks such as 0,1", r"(\d+(, *\d+)*)?"),
        TORCHRUN,
        "Show only these local ranks.",
    )
    duplicate_stdout_filters: str | None = _torchrun(None, _any_text("WORDS"), TORCHRUN, "Copy matching lines.")
    duplicate_stderr_filters: str | None = _torchrun(None, _any_text("WORDS"), TORCHRUN, "Copy matching lines.")
    logs_specs: str | None = _torchrun(None, text("NAME"), TORCHRUN, "A plug-in that places the logs.")
    event_log_handler: str | None = _torchrun(None, text("NAME"), TORCHRUN, "Where its events are logged.")
    numa_binding: str | None = _torchrun(
        None, choice("node", "socket", "exclusive", "core-complex"), TORCHRUN, "Bind workers to CPUs near their GPU."
    )
    exit_barrier_timeout: float | None = _torchrun(None, SECONDS, TORCHRUN, "Seconds to wait for the other nodes' end.")
    virtual_local_rank: bool = _torchrun(False, SWITCH, TORCHRUN, "Each worker sees one GPU, as LOCAL_RANK 0.")

    def torchrun_flags(self) -> tuple[str, ...]:
        """The flags that torchrun itself acts on."""
        given = {name: getattr(self, name) for name, option in OPTIONS.items() if option.group == TORCHRUN}
        return tuple(flag(name) + ("" if value is True else f"={value}") for name, value in given.items() if value)

    def interpreter(self) -> str:
        """The workers'."""
        python = os.path.expanduser(self.python or sys.executable)
        return os.path.abspath(python) if "/" in python else python

    def prefix_words(self) -> list[str]:
        return shlex.split(self.node_prefix or "")

    def says_where_to_meet(self) -> bool:
        return self.node_rank is not None or bool(self.master_addr or self.rdzv_endpoint)

    def rendezvous_option(self, key: str) -> str | None:
        pairs = (pair.partition("=") for pair in (self.rdzv_conf or "").split(","))
        return next((value.strip() for name, _, value in pairs if name.strip() == key), None)


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Settings)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
