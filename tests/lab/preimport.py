"""Saves the tests' launches their imports, which are most of their time.

A server makes the imports once. An interpreter that is started as a launcher, a node, a template or torchrun hands
itself over to one, from sitecustomize. A fork of the server takes its descriptors, variables, folder and namespaces,
and runs its command line. forgelaunch itself runs unchanged, and torch is out of its sight until something imports it.

This much differs from a real start:
- The fork is not its starter's child. The interpreter stays as a stand-in, which passes signals and the exit status
  on, but cannot pass SIGSTOP. A template has none, as a kept one has none.
- The template has not observed torch's own import.
- Python's standard streams remember whether the server's could seek.
- Once Python has shut down, a worker skips the destructors of torch's C++ libraries.

A test that could tell is marked `fresh`, or `fresh("launcher")` for that process only. `pytest --fresh` marks them all.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import marshal
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
from importlib.machinery import ModuleSpec

# Each server's folders of forgelaunch, and its modules of torch.
_IN_A_TEMPLATE = ["template", "worker"]
_SERVERS = {
    "forgelaunch": (["cli", "node"], []),
    "torch": (_IN_A_TEMPLATE, ["torch.distributed.run"]),
    "compiler": (_IN_A_TEMPLATE, ["torch.distributed.run", "torch._dynamo"]),
}
_LIBC = ctypes.CDLL(None)
_PIDFD_OPEN = 434  # on every architecture; conda's Python has no os.pidfd_open
_ROOM = " " * (1 << 16)  # ps and /proc show the memory in which the server got its arguments and variables


@contextlib.contextmanager
def serving(folder, environ):
    """The servers, each on a socket of its name in `folder`. One is idle until it is called."""
    variables, servers = {"OMP_NUM_THREADS": "1", **environ, "ROOM": _ROOM}, []
    for name, (_, of_torch) in _SERVERS.items():
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(f"{folder}/{name}")
            listener.listen(64)
            shown = ("template" if of_torch else "") + _ROOM[:2048]
            command = [sys.executable, "-u", __file__, name, str(listener.fileno()), shown]
            options = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()], "start_new_session": True}
            servers.append(subprocess.Popen(command, env=variables, **options))
    try:
        yield
    finally:
        for server in servers:
            server.kill()
            server.communicate()


def addresses(folder, *, compiler):
    """The server for each kind of process."""
    ours, torch = f"{folder}/forgelaunch", f"{folder}/torch"
    return {"launcher": ours, "node": ours, "template": f"{folder}/compiler" if compiler else torch, "torchrun": torch}


class _Hidden:
    """Takes modules out of sys.modules. As their finder and loader, it puts them all back when one is imported."""

    def __init__(self, names):
        self._modules = {name: sys.modules.pop(name) for name in names}
        self._specs = {name: module.__spec__ for name, module in self._modules.items() if "." not in name}
        sys.meta_path.insert(0, self)

    def find_spec(self, name, path=None, target=None):
        if real := self._specs.get(name):
            spec = ModuleSpec(name, self, origin=real.origin)
            spec.submodule_search_locations = real.submodule_search_locations
            return spec
        return None

    def create_module(self, spec):
        return self._modules[spec.name]

    def exec_module(self, module):
        module.__spec__ = self._specs[module.__name__]
        sys.modules.update(self._modules)
        self._specs = {}


def _import(folders, of_torch):
    gc.disable()
    sys.modules["torch"] = None  # so those of our modules that need it are left out
    for folder in folders:
        with contextlib.suppress(ModuleNotFoundError):
            package = importlib.import_module(f"forgelaunch.{folder}")
            for name in (each.name for each in pkgutil.iter_modules(package.__path__) if each.name != "__main__"):
                with contextlib.suppress(ModuleNotFoundError):
                    importlib.import_module(f"{package.__name__}.{name}")
    del sys.modules["torch"]
    before = set(sys.modules)
    for name in of_torch:
        importlib.import_module(name)
    new = (name for name in sys.modules if name not in before and not name.startswith("__"))
    _Hidden([name for name in new if name.partition(".")[0] not in sys.stdlib_module_names])
    gc.freeze()
    gc.enable()
    _LIBC.on_exit(_LIBC._exit, None)  # it comes before the destructors, which are half of a worker's exit


def _await_caller(listener):
    """The server's input is closed when pytest ends, however that does."""
    if sys.stdin in select.select([sys.stdin, listener], [], [])[0]:
        os._exit(0)


def _serve(listener):
    """Returns only in a fork, with its caller."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        _await_caller(listener)
        caller, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return caller
        caller.close()


def _take_over(caller):
    """Returns only in the fork that takes the caller's place. Its parent ties the two together."""
    message, received, _, _ = socket.recv_fds(caller, 1 << 18, 64)
    if not message or (about := marshal.loads(message))["python"] != [sys.executable, os.environ.get("LD_PRELOAD")]:
        os._exit(0)
    if about["library_path"] - set(os.environ.get("LD_LIBRARY_PATH", "").split(":")) - {""}:
        os._exit(0)
    if not _enter_namespaces(about["pid"]):
        os._exit(0)
    if pid := os.fork():
        for descriptor in received:
            os.close(descriptor)
        _look_after(pid, caller, has_stand_in=about["stays"])
    caller.close()
    _take_descriptors(received, about["descriptors"])
    _become(about)


def _look_after(pid, caller, *, has_stand_in):
    with contextlib.suppress(OSError):
        caller.send(b"%d" % pid)
    if has_stand_in and caller in select.select([caller, _LIBC.syscall(_PIDFD_OPEN, pid, 0)], [], [])[0]:
        os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(OSError):
        caller.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _enter_namespaces(pid):
    """False if that is not allowed, or the caller has gone."""
    paths = {f"/proc/{pid}/ns/{kind}": f"/proc/self/ns/{kind}" for kind in ("net", "uts", "mnt")}
    with contextlib.suppress(OSError), contextlib.ExitStack() as files:
        others = [files.enter_context(open(path)) for path, own in paths.items() if not os.path.samefile(path, own)]
        return all(_LIBC.setns(each.fileno(), 0) == 0 for each in others)
    return False


def _take_descriptors(received, numbers):
    copies = [fcntl.fcntl(each, fcntl.F_DUPFD, max(*numbers, *received) + 1) for each in received]
    for each in received:
        os.close(each)
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
        os.close(copy)


def _take_variables(environ):
    """As an exec would leave them. The tests know their processes by what /proc shows of these."""
    with open("/proc/self/stat") as file:
        address, end = map(int, file.read().rpartition(")")[2].split()[47:49])
    os.environ.clear()
    ctypes.memset(address, 0, end - address)
    for name, value in environ.items():
        entry = name + b"=" + value
        assert address + len(entry) < end
        ctypes.memmove(address, entry, len(entry))
        _LIBC.putenv(ctypes.c_void_p(address))
        os.environ._data[name] = value
        address += len(entry) + 1


def _become(about):
    os.setsid()
    os.chdir(about["folder"])
    os.umask(about["umask"])
    _take_variables(about["environ"])
    if about["ignores_hang_up"]:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.path[:] = about["path"]
    sys.modules["tempfile"].tempdir = None
    _renew_instance()
    sys.modules.pop("sitecustomize", None)
    importlib.invalidate_caches()
    importlib.import_module("sitecustomize")  # for what the test has added to it
    sys.orig_argv = about["command"]


def _renew_instance():
    """Launchers tell each other apart by this, which is drawn when its module is imported."""
    instance = os.urandom(8).hex()
    for name, module in sys.modules.items():
        if name.startswith("forgelaunch.") and hasattr(module, "INSTANCE"):
            module.INSTANCE = instance


def _run(words):
    if words[0] == "-m":
        sys.argv = words[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(words[1], run_name="__main__")
    else:
        sys.argv = words[words[0] == "-u" :]
        with open(sys.argv[0]) as file:
            code = compile(file.read(), file.name, "exec")
        exec(code, {"__name__": "__main__", "__file__": sys.argv[0]})


if __name__ == "__main__":
    del sys.path[0]
    own_socket = socket.socket(fileno=int(sys.argv[2]))
    _await_caller(own_socket)
    _import(*_SERVERS[sys.argv[1]])
    _take_over(_serve(own_socket))
    _run(sys.orig_argv[1:])
