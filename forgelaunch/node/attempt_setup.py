"""What an attempt's gates, its torchrun and its workers are started with."""

from forgelaunch.control.orders import Start, StartWorkers
from forgelaunch.control.updates import Ready
from forgelaunch.node.attempt_files import AttemptFiles
from forgelaunch.node.context import NodeContext
from forgelaunch.node.environment import flight_recorder
from forgelaunch.worker.protocol import ForkTorchrun

_LOGGING_FLAGS = ("--tee", "--redirects", "--logs-specs", "--event-log-handler")


class AttemptSetup:
    def __init__(self, context: NodeContext, number: int, start: Start, ready: Ready, files: AttemptFiles) -> None:
        config, built, script = context.config, context.environment, context.preparation.script
        self._config, self._environment = config, built
        self.number, self.start, self.ready, self.files = number, start, ready, files
        self.ranks = range(start.first_rank, start.first_rank + ready.workers)
        self.logs_for_user = any(flag.startswith(_LOGGING_FLAGS) for flag in config.torchrun_flags)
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
        self._gates_own = {**{name: network[name] for name in withheld}, **script.constants}

    def for_gate(self, rank: int, size: int) -> dict[str, str]:
        """All the variables of a gate that has `size` ranks."""
        start = self.start
        place = {"RANK": rank, "LOCAL_RANK": rank - start.first_rank, "WORLD_SIZE": start.world_size}
        variables = {
            **self._environment.for_workers(self.ready.workers),
            **{name: str(number) for name, number in place.items()},
            **self.variables,
            **self._gates_own,
            **self._environment.for_gate(whole_job=size == start.world_size),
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
