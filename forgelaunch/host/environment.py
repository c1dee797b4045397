"""The variables that the workers get from the user, nccl.conf and this host. An override brings a warning."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from forgelaunch import linux
from forgelaunch.host import devices
from forgelaunch.host.devices import Listing
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.protocol.local import ASYNC_ERRORS
from forgelaunch.protocol.network import InterfaceRequest
from forgelaunch.protocol.orders import NodeConfig
from forgelaunch.settings.schema import Origin
from forgelaunch.text import masked
from forgelaunch.waiting import call_within

LIBRARY_PATH, IFNAME = "LD_LIBRARY_PATH", "NCCL_SOCKET_IFNAME"
_YIELD_TO_USER = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY")
# The health check logs to the node, writes none of the files that the user has named, and ends as soon as NCCL fails.
_IN_THE_HEALTH_CHECK: dict[str, str | None] = {
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_FILE": "/dev/stdout",
    "NCCL_TOPO_DUMP_FILE": os.devnull,
    "NCCL_GRAPH_DUMP_FILE": os.devnull,
    "TORCH_FR_BUFFER_SIZE": "0",
    "TORCH_NCCL_TRACE_BUFFER_SIZE": None,
    "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": None,
    "TORCH_FR_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_FR_WAIT_TIMEOUT_DUMP_MILSEC": "50",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "50",
    ASYNC_ERRORS: "3",  # an abort of the communicator would let the health check go on, and find a wrong sum
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "0",  # torch 2.7.0 turns it on for a group with a device, and it can hang
}
_HOME_S = 5.0
_DEPRECATED = ("NCCL_ASYNC_ERROR_HANDLING", "NCCL_BLOCKING_WAIT", "NCCL_DESYNC_DEBUG", "NCCL_ENABLE_TIMING")


@dataclass(frozen=True)
class Environment:
    variables: dict[str, str]
    nccl_conf: dict[str, str]
    request: InterfaceRequest | None
    gpus: Listing
    warnings: tuple[Fault, ...]

    def for_workers(self, workers: int) -> dict[str, str]:
        """As torchrun does. It has to be in place before torch is imported."""
        return {"OMP_NUM_THREADS": "1", **self.variables} if workers > 1 else self.variables

    def nccl_settings(self) -> dict[str, str]:
        given = {**self.nccl_conf, **self.variables}
        return {name: masked(name, value) for name, value in sorted(given.items()) if name.startswith("NCCL_")}

    def with_network(self, exports: Mapping[str, str]) -> dict[str, str]:
        given = {**self.nccl_conf, **self.variables}
        return {name: value for name, value in exports.items() if name not in _YIELD_TO_USER or not given.get(name)}

    def withheld(
        self, exports: Mapping[str, str], touched: Collection[str], *, is_one_host: bool, has_gpus: bool
    ) -> set[str]:
        """Those of the network's `exports` that only the health check gets. The script may set the `touched` ones."""
        if self.request and not self.request.read_by_nccl:
            return set()
        names = {name for name in exports if name.endswith("_SOCKET_IFNAME")}
        # A variable governs every group, and a job on one host may still make one with another host.
        if is_one_host:
            return {name for name in names if name != IFNAME or has_gpus or name in touched}
        return set() if self.request else names.intersection(touched)

    def for_health_check(self, *, whole_job: bool) -> dict[str, str | None]:
        """What differs in a health check's process. A trial among some of the ranks is not `whole_job`."""
        given = {**self.nccl_conf, **self.variables}
        variables = dict(_IN_THE_HEALTH_CHECK)
        if subsystems := given.get("NCCL_DEBUG_SUBSYS"):
            variables["NCCL_DEBUG_SUBSYS"] = f"{subsystems},INIT"
        if not whole_job:  # a graph file names GPUs that the trial lacks, and only a value can mask nccl.conf's
            variables["NCCL_GRAPH_FILE"] = os.devnull if "NCCL_GRAPH_FILE" in self.nccl_conf else None
        return variables


def build(config: NodeConfig, own: Mapping[str, str]) -> Environment:
    """`own` is the environment that the node was started with. Raises Faulted."""
    inherited = {**config.defaults, **own, **config.forwarded}
    conf = read_nccl_conf({**inherited, **config.variables})
    variables, said = dict(inherited), []
    for name, value in config.variables.items():
        origin = config.origins.get(f"env.{name}", Origin("--env"))
        if name == LIBRARY_PATH:
            continue
        if origin.is_file and inherited.get(name, value) != value:
            said.append(f"{name} is set in the environment, which wins over {origin}.")
            continue
        if (earlier := inherited.get(name, conf.get(name, value))) != value:
            where = "the environment" if name in inherited else "nccl.conf"
            said.append(f"{name}={masked(name, value)} from {origin} overrides {masked(name, earlier)} from {where}.")
        variables[name] = value

    paths = [*config.library_path, *(each.get(LIBRARY_PATH, "") for each in (config.variables, inherited, own))]
    variables.pop(LIBRARY_PATH, None)
    if folders := dict.fromkeys(folder for path in paths for folder in path.split(":") if folder):
        variables[LIBRARY_PATH] = ":".join(folders)  # an empty entry would mean the current folder

    said += _async_error_handling(variables)
    request = _request(config, variables, inherited, conf)
    earlier = variables.get(IFNAME) or conf.get(IFNAME, "")
    if request and not request.read_by_nccl and earlier and request.value not in ("none", earlier):
        said.append(f"The interface {request.value} from {request.origin} overrides {IFNAME}={earlier}.")

    # A job's id that only came over ssh says nothing of this host's GPUs.
    gpus = devices.listing({name: value for name, value in variables.items() if name != "SLURM_JOB_ID" or name in own})
    chosen = devices.selection(config, gpus, variables)
    variables |= chosen
    if gpus.entries and chosen:
        gpus = replace(devices.listing(variables), source=gpus.source)
    warnings = (*(Fault(FaultKind.ENVIRONMENT, each) for each in said), *devices.compare_with_grant(config, own))
    return Environment(variables, conf, request, gpus, warnings)


def flight_recorder(given: Collection[str], dump_prefix: str, torch_version: str) -> dict[str, str]:
    """Turn the recorder on, unless its variables are among those `given`.

    Newer versions warn of the old names, and older ones know no others.
    """
    version = tuple(int(part) for part in torch_version.split(".")[:2] if part.isdecimal())
    wanted = [  # the old name, the new one, the version that brought it, and the value
        ("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE", (2, 8), "2000"),
        ("TORCH_NCCL_DEBUG_INFO_TEMP_FILE", "TORCH_FR_DUMP_TEMP_FILE", (2, 8), dump_prefix),
        ("TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_FR_DUMP_ON_TIMEOUT", (2, 16), "1"),
    ]
    return {
        new if version >= since else old: value
        for old, new, since, value in wanted
        if old not in given and new not in given
    }


def read_nccl_conf(environ: Mapping[str, str]) -> dict[str, str]:
    """As NCCL reads them: the first definition wins, and nothing is trimmed or unquoted."""
    conf: dict[str, str] = {}
    for path in (environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        for name, equals, value in (line.partition("=") for line in _read_within(path).split("\n")):
            if equals and not name.startswith("#"):
                conf.setdefault(name, value)
    return conf


def _read_within(path: str) -> str:
    """The home folder may stall, and a job on gloo would never have read the file."""
    try:
        return call_within(lambda: linux.read(path), _HOME_S)
    except TimeoutError:
        return ""


def _async_error_handling(variables: dict[str, str]) -> list[str]:
    variables[ASYNC_ERRORS] = variables.get(ASYNC_ERRORS) or "1"
    said = [
        f"{old}={variables[old]} is a deprecated spelling and has no effect: TORCH_{old}={new} masks it."
        for old in _DEPRECATED
        if old in variables and (new := variables.get(f"TORCH_{old}", variables[old])) != variables[old]
    ]
    if variables[ASYNC_ERRORS].strip() == "0":
        said.append(f"{ASYNC_ERRORS}=0: a failed NCCL collective will hang the job instead of ending it.")
    return said


def _request(
    config: NodeConfig, variables: dict[str, str], inherited: dict[str, str], conf: dict[str, str]
) -> InterfaceRequest | None:
    """The flag, then NCCL_SOCKET_IFNAME, then settings files, then nccl.conf."""
    origin = config.origins.get("interface", Origin("--interface"))
    ours = InterfaceRequest(config.interface, str(origin)) if config.interface else None
    variable_is_from_file = IFNAME not in inherited and config.origins.get(f"env.{IFNAME}", Origin("--env")).is_file
    if ours and (not origin.is_file or variable_is_from_file):
        return ours
    if len(value := variables.get(IFNAME, "")) > 1:  # NCCL takes anything shorter as unset
        return InterfaceRequest(value, IFNAME, read_by_nccl=True)
    if not ours and IFNAME not in variables and len(conf.get(IFNAME, "")) > 1:
        return InterfaceRequest(conf[IFNAME], "nccl.conf", read_by_nccl=True)
    return ours
