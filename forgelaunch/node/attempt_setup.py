"""What an attempt's health check, its torchrun and its workers are started with: files, variables and flags."""

import contextlib
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from forgelaunch.host.environment import flight_recorder
from forgelaunch.host.scratch import Scratch
from forgelaunch.node.context import NodeContext
from forgelaunch.protocol.local import ForkTorchrun
from forgelaunch.protocol.orders import NodeConfig, Start, StartWorkers
from forgelaunch.protocol.updates import Ready
from forgelaunch.runs import folder
from forgelaunch.runs.paths import RunPaths
from forgelaunch.settings import hostfile
from forgelaunch.waiting import in_thread

_RUN_FOLDER_S = 2.0
_MOVE_S, _MOST_MOVED_BYTES = 20.0, 256 << 20
_TEMP_FOLDER_S = 60.0  # torchrun cannot start without one

_LOGGING_FLAGS = ("--tee", "--redirects", "--logs-specs", "--event-log-handler")


@dataclass(frozen=True)
class AttemptFiles:
    hostfile: str
    torchrun_logs: str
    """In the temp folder, as under torchrun. In a home folder that is full, the script's print would fail.

    If it is to hold the script's output, it lies beside the node's scratch folder, and outlasts that.
    """
    run_folder: str
    """If the run's own cannot be written, the temp folder stands in for it."""

    @property
    def paths(self) -> RunPaths:
        return RunPaths(Path(self.run_folder))


async def create_files(scratch: Scratch, config: NodeConfig, start: Start, number: int) -> AttemptFiles:
    """Raises OSError if there is no temp folder to write in."""
    text = hostfile.render(hostfile.parse(start.hostfile, "the job").hosts)
    hosts = await in_thread(lambda: scratch.write("hostfile", text), _TEMP_FOLDER_S)
    torchrun_logs = str(hosts.parent / f"torchrun-{number}")
    if _has_logs_for_user(config):
        torchrun_logs = await in_thread(lambda: tempfile.mkdtemp("", "output-", hosts.parents[1]), _TEMP_FOLDER_S)
    if start.run_folder:  # a probe has none
        with contextlib.suppress(OSError):
            await in_thread(lambda: _make_folder(Path(start.run_folder), number), _RUN_FOLDER_S)
            return AttemptFiles(str(hosts), torchrun_logs, start.run_folder)
    await in_thread(lambda: _make_folder(hosts.parent, number), _TEMP_FOLDER_S)
    return AttemptFiles(str(hosts), torchrun_logs, str(hosts.parent))


async def keep_torchrun_logs(files: AttemptFiles, attempt: int, *, are_open: bool) -> bool:
    """Move the redirected streams to the run's folder. False if they also stay where they are."""
    logs, copy = Path(files.torchrun_logs), files.paths.torchrun_logs(attempt)

    def copy_them() -> bool:
        """Whether the originals may go."""
        if not (size := folder.size(logs)):  # with --log-dir they are elsewhere
            return True
        has_no_run_folder = Path(files.hostfile).parent == files.paths.folder
        # Large ones would push other runs out, and then be pruned themselves.
        if size > _MOST_MOVED_BYTES or has_no_run_folder:
            return False
        try:
            shutil.copytree(logs, copy, dirs_exist_ok=True)
        except OSError:
            for each in logs.iterdir():  # other hosts may have copied theirs there
                shutil.rmtree(copy / each.name, ignore_errors=True)
            return False
        return not are_open

    with contextlib.suppress(OSError):
        if await in_thread(copy_them, _MOVE_S):
            await in_thread(lambda: shutil.rmtree(logs, ignore_errors=True), _MOVE_S)
            return True
    return False


def _has_logs_for_user(config: NodeConfig) -> bool:
    return any(flag.startswith(_LOGGING_FLAGS) for flag in config.torchrun_flags)


def _make_folder(run_folder: Path, attempt: int) -> None:
    for each in (run_folder, RunPaths(run_folder).attempt(attempt)):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)


class AttemptSetup:
    def __init__(self, context: NodeContext, number: int, start: Start, ready: Ready, files: AttemptFiles) -> None:
        config, built, script = context.config, context.environment, context.preparation.script
        self._config, self._environment = config, built
        self.number, self.start, self.ready, self.files = number, start, ready, files
        self.ranks = range(start.first_rank, start.first_rank + ready.workers)
        self.logs_for_user = _has_logs_for_user(config)
        network = built.with_network(start.variables)
        withheld = built.withheld(
            network, script.touched, is_one_host=start.is_one_host, has_gpus=ready.software.gpu_count > 0
        )
        dumps = str(files.paths.flight_recorder_prefix(number))
        self.variables = {
            **{name: value for name, value in built.variables.items() if name.startswith("PET_")},
            **flight_recorder({*built.variables, *script.touched}, dumps, ready.software.torch),
            **{name: value for name, value in network.items() if name not in withheld},
            **config.task_variables,
            "FORGELAUNCH_HOSTFILE": files.hostfile,
        }
        """Added to those that torchrun gives each worker."""
        self._health_checks_own = {**{name: network[name] for name in withheld}, **script.constants}

    def for_health_check(self, rank: int, size: int) -> dict[str, str]:
        """All the variables of a health check that has `size` ranks."""
        start = self.start
        place = {"RANK": rank, "LOCAL_RANK": rank - start.first_rank, "WORLD_SIZE": start.world_size}
        variables = {
            **self._environment.for_workers(self.ready.workers),
            **{name: str(number) for name, number in place.items()},
            **self.variables,
            **self._health_checks_own,
            **self._environment.for_health_check(whole_job=size == start.world_size),
            "MASTER_ADDR": start.address,
        }
        return {name: value for name, value in variables.items() if value is not None}

    def torchrun_order(self, request: StartWorkers, workers_socket: str) -> ForkTorchrun:
        config, workers = self._config, self.ready.workers
        # Left alone, torchrun would leave a folder in /tmp at every start.
        own = [f"--nproc-per-node={workers}", f"--log-dir={self.files.torchrun_logs}"]
        if not self.logs_for_user:  # nothing then waits for torchrun to notice a worker's end
            own.append("--monitor-interval=5")
        return ForkTorchrun(
            flags=(*own, *self.start.rendezvous_flags, *config.torchrun_flags),
            address=self.start.address,
            port=request.port,
            serves_store=request.serves_store,
            workers=workers,
            workers_socket=workers_socket,
            variables=self._environment.for_workers(workers),
            sponsor=config.sponsor,
            shutdown_timeout=config.shutdown_timeout,
            orphan_timeout=config.orphan_timeout,
        )
