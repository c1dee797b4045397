"""What an attempt's torchrun and its workers are started with."""

from forgelaunch.control.orders import NodeConfig, Start
from forgelaunch.control.updates import Ready
from forgelaunch.node.attempt_files import AttemptFiles
from forgelaunch.node.environment import Environment, flight_recorder
from forgelaunch.node.script_variables import ScriptVariables
from forgelaunch.worker.protocol import ForkTorchrun

_LOGGING_FLAGS = ("--tee", "--redirects", "--logs-specs", "--event-log-handler")


class AttemptSetup:
    def __init__(
        self,
        config: NodeConfig,
        built: Environment,
        script: ScriptVariables,
        start: Start,
        ready: Ready,
        files: AttemptFiles,
    ) -> None:
        self._config, self._start, self._ready, self._files = config, start, ready, files
        self.logs_for_user = any(flag.startswith(_LOGGING_FLAGS) for flag in config.torchrun_flags)
        network = built.with_network(start.variables)
        withheld = built.withheld(network, script.touched, has_gpus=ready.software.gpu_count > 0)
        self.variables = {
            **{name: value for name, value in built.variables.items() if name.startswith("PET_")},
            **flight_recorder({*built.variables, *script.touched}, str(files.lasting), ready.software.torch),
            **{name: value for name, value in network.items() if name not in withheld},
            **config.task_variables,
            "FORGELAUNCH_HOSTFILE": str(files.hostfile),
        }
        """Added to those that torchrun gives each worker."""
        self.gate_variables = {**{name: network[name] for name in withheld}, **script.constants}
        """Added for the gate alone."""

    def torchrun_order(self, attempt: int, stand_in_socket: str) -> ForkTorchrun:
        start = self._start
        # Left alone, torchrun would leave a folder in /tmp at every start.
        own = [f"--nproc-per-node={self._ready.workers}", f"--log-dir={self._files.torchrun_logs}"]
        if not self.logs_for_user:  # nothing then waits for torchrun to notice a worker's end
            own.append("--monitor-interval=5")
        flags = (*own, *start.rendezvous_flags, *self._config.torchrun_flags)
        return ForkTorchrun(
            f"torchrun-{attempt}", flags, start.address, start.port, start.serves_store, stand_in_socket
        )
