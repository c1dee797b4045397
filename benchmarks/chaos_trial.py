"""One job of the chaos benchmark, with every feature on. It mounts disks, so it needs a mount namespace of its own."""

import contextlib
import http.server
import json
import os
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import psutil
from benchkit import FORGELAUNCH, start
from lab import gpukit
from lab.labkit import Lab

JOB = str(Path(__file__).with_name("chaos_job.py"))
PATIENCE_S = 400
_MARK = "CHAOS_TRIAL"


class Webhook(http.server.BaseHTTPRequestHandler):
    """The path says how it behaves."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(PATIENCE_S if self.path == "/hangs" else 0)
        self.send_response(500 if self.path == "/fails" else 200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


class Trial:
    """It works in the current folder. Use it in a `with`."""

    def __init__(self, hosts: int, workers: int) -> None:
        """With no `hosts`, the job runs on this one."""
        self.hosts, self.workers = hosts, workers
        self.home, self.temp = Path("home").resolve(), Path("temp").resolve()
        self.reading = threading.Lock()
        """Whoever holds it keeps the job's output from being read."""
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Trial":
        self._mount_disks()
        self.lab = self._undo.enter_context(Lab(self.hosts)) if self.hosts else None
        self._undo.callback(self._kill_leftovers)
        self._environ = os.environ | {
            "XDG_STATE_HOME": str(self.home),
            "XDG_CACHE_HOME": str(self.home),
            "TMPDIR": str(self.temp),
            "FAKEGPU_NVML": os.path.abspath("nvml"),
            "no_proxy": "*",
        }
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def launch(self, job: Sequence[str], flags: Sequence[str] = (), webhook: str = "works") -> None:
        """`flags` come last, and so overrule the usual ones."""
        place = [f"--hosts={','.join(self.lab.nodes)}", "--forward-env=TMPDIR"] if self.lab else ["--standalone"]
        features = [
            *("--name=chaos", "--report=report.json", "--check=true", "--avoid-bad-hosts", "--on-event=cat"),
            *("--max-restarts=2", "--give-up-after=2", "--renew-restarts-after=600", "--hang-timeout=auto"),
            *(f"--metrics-file={self.home}/job.prom", f"--compile-cache={self.home}/compiled"),
            f"--webhook=http://127.0.0.1:{self._serve_webhook()}/{webhook}",
        ]
        on_gpus = ["--gpu"] if gpukit.is_emulated() else []
        command = [
            FORGELAUNCH,
            "run",
            *place,
            f"--nproc-per-node={self.workers}",
            *features,
            *flags,
            JOB,
            *job,
            *on_gpus,
        ]
        with open("errors", "wb") as errors:
            variables = self._environ | {_MARK: os.getcwd()}
            self.launcher = start(*self._login(), *command, env=variables, stdout=subprocess.PIPE, stderr=errors)
        threading.Thread(target=self._read_output, daemon=True).start()

    def ask(self, *words: str) -> subprocess.CompletedProcess:
        command = [*self._login(), FORGELAUNCH, *words]
        return subprocess.run(command, env=self._environ, capture_output=True, timeout=PATIENCE_S)

    def await_step(self, step: int) -> None:
        """Or the launcher's end."""
        while self.launcher.poll() is None and self.step() < step:
            time.sleep(0.05)

    def step(self) -> int:
        return int(Path("step.0").read_text()) if Path("step.0").exists() else -1

    def report(self) -> dict:
        return json.loads(Path("report.json").read_text())

    def processes(self) -> list[psutil.Process]:
        """The job's, on every host."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == os.getcwd() or self._is_node_of_the_lab(process):
                    found.append(process)
        return found

    def leftovers(self) -> list[str]:
        """What is still there a few seconds after the end. The local compile cache is meant to stay."""
        deadline = time.monotonic() + 20
        while True:
            files = [str(path) for path in self.temp.glob("forgelaunch-*/*") if "compile" not in path.name]
            found = [*map(describe, self.processes()), *files]
            if not found or time.monotonic() > deadline:
                return found
            time.sleep(0.5)

    def _is_node_of_the_lab(self, process: psutil.Process) -> bool:
        """A node gets the launcher's variables only after it has started."""
        if not self.lab or "forgelaunch.node" not in process.cmdline():
            return False
        return any(self.lab.is_on(host, process.pid) for host in self.lab.nodes)

    def _login(self) -> list[str]:
        return self.lab.on("login") if self.lab else []

    def _mount_disks(self) -> None:
        """The home is on ext4, which can be frozen."""
        self.home.mkdir()
        self.temp.mkdir()
        subprocess.run(["mkfs.ext4", "-q", "-m0", "home.img", "256M"], check=True, stdout=subprocess.DEVNULL)
        subprocess.run(["mount", "-o", "loop", "home.img", self.home], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=80m", "temp", self.temp], check=True)
        self._undo.callback(subprocess.run, ["umount", "--lazy", self.home, self.temp], check=True)

    def _serve_webhook(self) -> int:
        """On the loopback of the launcher's host."""
        with self.lab.entered("login") if self.lab else contextlib.nullcontext():
            server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Webhook)
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return server.server_port

    def _read_output(self) -> None:
        while os.read(self.launcher.stdout.fileno(), 1 << 16):
            with self.reading:
                pass

    def _kill_leftovers(self) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()


def describe(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return f"{process.pid} " + " ".join(os.path.basename(word) for word in process.cmdline()[:5] if word.strip())
    return str(process.pid)


def weights() -> list[str]:
    return [path.read_text() for path in sorted(Path().glob("weights.*"))]
