"""The template's imports, and whether they leave it fit to be forked."""

import contextlib
import ctypes
import gc
import glob
import importlib
import importlib.machinery
import inspect
import json
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

from forgelaunch import linux, wire
from forgelaunch.worker.protocol import Load, Surveyed

_ALWAYS = ("torch", "torch.distributed.run", "forgelaunch.worker.start", "forgelaunch.worker.torchrun")
_WHEN_WARM = ("torch._dynamo",)  # every optimizer imports it


class Preloaded:
    def __init__(self, load: Load) -> None:
        self._load = load
        self._user_files: dict[str, int] = {}
        self._torch_version = ""
        self.unforkable = ""
        gc.disable()
        try:
            self._facts = self._import_all()
        except BaseException:
            self._facts = Surveyed(torch=self._torch_version, error=traceback.format_exc()[-8000:])
        # Frozen objects are never scanned, so the workers go on sharing their pages, and exit sooner.
        gc.freeze()
        gc.enable()

    def survey(self) -> Surveyed:
        stale = any(_modified(path) != when for path, when in self._user_files.items())
        return replace(self._facts, unforkable=self.unforkable, stale=stale, shadowed=self._shadowed())

    def _import_all(self) -> Surveyed:
        with _quick_frame_lookup():
            for name in _ALWAYS:
                importlib.import_module(name)
            before = set(os.environ)
            for name in _WHEN_WARM if self._load.warm else ():
                importlib.import_module(name)
        for name in os.environ.keys() - before:  # caches that it fills again on demand
            del os.environ[name]
        self._own_modules = {name for name in sys.modules if "." not in name}
        # Thread pools that know about fork, such as OpenBLAS's, end at the first one.
        facts, threads = _ask_a_fork(), _thread_count()
        self._torch_version, culprit = facts["torch"], "importing torch"
        if self._load.warm and self._load.preload:
            self._import_users(self._load.preload)
            facts, culprit = _ask_a_fork(), "preloading " + ", ".join(self._load.preload)
        if facts.pop("cuda_started") or _driver_is_initialized():
            self.unforkable = f"{culprit} initializes CUDA"
        elif threading.active_count() > 1 or _thread_count() > threads:
            self.unforkable = f"{culprit} leaves a thread running"
        return wire.load(Surveyed, facts)

    def _import_users(self, names: Iterable[str]) -> None:
        known = set(sys.modules)
        sys.path.insert(0, self._load.search_path)
        for name in names:
            importlib.import_module(name)
        sys.path.remove(self._load.search_path)
        files = (vars(sys.modules[name]).get("__file__") for name in sys.modules.keys() - known if sys.modules[name])
        self._user_files = {path: _modified(path) for path in files if isinstance(path, str)}

    def _shadowed(self) -> str:
        """A fresh interpreter would import the user's file where a fork already has the library's."""
        if self._facts.error:
            return ""
        finder = importlib.machinery.FileFinder(self._load.search_path, (importlib.machinery.SourceFileLoader, [".py"]))
        for name in self._own_modules - {"__main__", "__mp_main__", "forgelaunch"}:
            spec, loaded = finder.find_spec(name), getattr(sys.modules.get(name), "__spec__", None)
            if spec and spec.origin and loaded and loaded.has_location and loaded.origin != spec.origin:
                return spec.origin
        return ""


@contextlib.contextmanager
def _quick_frame_lookup() -> Iterator[None]:
    """torch asks for the module of each frame that registers an operator, and inspect searches them all for it."""
    search = inspect.getmodule

    def getmodule(object: object, _filename: str | None = None) -> ModuleType | None:
        named = sys.modules.get(object.f_globals.get("__name__", "")) if inspect.isframe(object) else None
        return named or search(object, _filename)

    inspect.getmodule = getmodule
    try:
        yield
    finally:
        inspect.getmodule = search


def _ask_a_fork() -> dict[str, Any]:
    """Counting devices can initialize CUDA, so a throwaway child does it."""
    reading, writing = os.pipe()
    if not os.fork():  # it is reaped later, with the other forks
        try:
            os.write(writing, json.dumps(_torch_facts()).encode())
            os.close(writing)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    if not answer:
        raise RuntimeError("torch failed while counting this host's devices")
    facts: dict[str, Any] = json.loads(answer)
    return facts


def _torch_facts() -> dict[str, Any]:
    import torch
    from torch.distributed.run import get_args_parser

    from forgelaunch.worker import private

    for name in [name for name in os.environ if name.startswith("PET_")]:
        del os.environ[name]
    return {
        "cuda_started": private.forked_after_cuda_init(),
        "torch": str(torch.__version__),
        "nccl": private.nccl_version(),
        "devices": {"gpu": torch.cuda.device_count(), "xpu": torch.xpu.device_count(), **private.plug_in_devices()},
        "torchrun_flags": re.findall(r"--[\w-]+", get_args_parser().format_help()),
    }


def _driver_is_initialized() -> bool:
    """Catches libraries that start the driver behind torch's back.

    cuDeviceGetCount fails until cuInit has been called. It fails in a fork too, so the template itself must ask.
    """
    if any(os.path.realpath(path) == "/dev/kfd" for path in glob.glob("/proc/self/fd/*")):  # ROCm
        return True
    if "/libcuda.so" not in linux.read("/proc/self/maps"):
        return False
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except (OSError, AttributeError):
        return False


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def _modified(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0
