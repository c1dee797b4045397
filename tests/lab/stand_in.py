"""The caller's side of preimport.py. Every interpreter of a test runs it, so it loads next to nothing."""

import _signal
import _socket
import marshal
import os
import sys


def hand_over(servers):
    """`servers` are by kind of process. Returns only if none of them takes this one's place."""
    if (kind := _kind(sys.orig_argv[1:])) not in servers:
        return
    descriptors = [int(name) for name in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{name}")]
    server, stays = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET), kind != "template"
    try:
        server.connect(servers[kind])
        rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, b"".join(n.to_bytes(4, sys.byteorder) for n in descriptors)
        server.sendmsg([marshal.dumps(_about() | {"descriptors": descriptors, "stays": stays})], [rights])
        pid = server.recv(16)
    except OSError:  # another user, or a container
        pid = None
    if not pid:
        server.close()
        return
    for descriptor in descriptors:
        os.close(descriptor)
    os._exit(_stand_in(int(pid), server) if stays else 0)


def _kind(words):
    if words[:2] == ["-m", "forgelaunch.node"]:
        return "node"
    if words[2:3] == ["template"] and words[0] == "-u":
        return "template"
    programs = {f"{sys.prefix}/bin/forgelaunch": "launcher", f"{sys.prefix}/bin/torchrun": "torchrun"}
    return programs.get(words[0]) if words else None


def _about():
    os.umask(umask := os.umask(0))
    return {
        "pid": os.getpid(),
        "python": [sys.executable, os.environ.get("LD_PRELOAD")],
        "library_path": set(os.environ.get("LD_LIBRARY_PATH", "").split(":")),
        "command": sys.orig_argv,
        "path": sys.path,
        "environ": dict(os.environb),
        "folder": os.getcwd(),
        "umask": umask,
        "ignores_hang_up": _signal.getsignal(_signal.SIGHUP) == _signal.SIG_IGN,
    }


def _stand_in(pid, server):
    """Ends as the fork does."""

    def pass_on(number, _):
        try:  # noqa: SIM105
            os.kill(pid, number)
        except ProcessLookupError:
            pass

    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2"):
        _signal.signal(getattr(_signal, f"SIG{name}"), pass_on)
    if (code := int(server.recv(16))) < 0:
        if -code != _signal.SIGKILL:
            _signal.signal(-code, _signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code
