"""What is known to be safe to import ahead of a script, and what a forked worker has to make anew.

Whatever is not on these lists is left to the workers. tests/template/test_allowed.py compares a fork with a fresh
interpreter for each package.
"""

import os
import sys
import time
from typing import Any

PACKAGES = frozenset(
    {
        *(
            "torch",
            "numpy",
            "transformers",
            "accelerate",
            "datasets",
            "peft",
            "trl",
            "evaluate",
            "hydra",
            "forgelaunch",
        ),
        *("lightning", "pytorch_lightning", "lightning_fabric"),  # up to where they ask for the rank
        # What torch and its compiler import, or do if it is installed.
        *("torchgen", "functorch", "typing_extensions", "sympy", "mpmath", "networkx", "jinja2", "markupsafe"),
        *("dill", "tqdm", "pynvml", "optree", "opt_einsum", "tabulate", "colorama", "triton", "cuda", "nvidia"),
        "wcwidth",
        *("setuptools", "_distutils_hack", "pkg_resources", "platformdirs"),
        # What Hugging Face's libraries do.
        *("huggingface_hub", "tokenizers", "safetensors", "kernels", "filelock", "fsspec", "packaging", "regex"),
        *("yaml", "psutil", "scipy", "sklearn", "joblib", "threadpoolctl", "narwhals", "pandas", "pyarrow", "dateutil"),
        *("pytz", "six", "xxhash", "multiprocess", "_multiprocess", "cloudpickle", "PIL", "sentencepiece"),
        *("httpx", "httpcore", "httpx2", "httpcore2", "h11", "anyio", "sniffio", "idna", "truststore", "certifi"),
        *("requests", "urllib3", "charset_normalizer", "click", "rich", "pygments", "attr"),
        *("aiohttp", "aiohappyeyeballs", "aiosignal", "frozenlist", "multidict", "propcache", "yarl"),
        # What Hydra and Lightning do.
        *("omegaconf", "antlr4", "lightning_utilities", "torchmetrics"),
    }
)
"""The standard library counts too."""

# What an import can do that makes one process differ from another. All else goes by the name of its audit event.
ENTROPY, GENERATOR, PID = "draws entropy", "makes an unseeded generator", "reads the process's id"
ARGUMENTS, ALL_VARIABLES = "reads the arguments", "reads all variables"
READS, WRITES, DRAWS = "reads a file", "writes a file", "uses a global random generator"

# In older versions of torch it makes a temp folder, and writes a module there.
_INSTANTIATOR, GENERATED_MODULE = "torch.distributed.nn.jit.instantiator", "_remote_module_non_scriptable.py"

HARMLESS_EVENTS = (
    *("builtins.id", "compile", "marshal.", "code.", "function.", "object.", "array.", "pickle.find_class"),
    *("sys._getframe", "sys.addaudithook", "gc.get_", "ctypes.", "os.putenv", "os.unsetenv", "socket.gethostname"),
    *("glob.", "pathlib.Path.glob", "pathlib.Path.rglob", "os.walk"),
)
"""By prefix. A fork inherits all that they do, or they lead to other events that are looked at."""

KNOWN_ACTIONS: dict[str, tuple[str, ...]] = {
    # `renew` makes these anew.
    "numpy.random.*": (ENTROPY,),
    "sympy.core.random": (GENERATOR,),
    "sympy.core.symbol": (GENERATOR,),
    "datasets.fingerprint": (GENERATOR,),
    "more_itertools.recipes": (GENERATOR,),
    "aiohttp._websocket.writer": (GENERATOR,),
    "multiprocessing.process": (ENTROPY,),
    "multiprocess.process": (ENTROPY,),
    "transformers.utils.hub": (ENTROPY,),
    _INSTANTIATOR: (PID, GENERATOR, "tempfile.mkdtemp", "os.mkdir", READS, WRITES),
    # These notice a fork by themselves.
    "filelock.*": (PID, READS),
    "fsspec.spec": (PID,),
    # They keep only the function, to call it later.
    "urllib.request": (ENTROPY,),
    "multiprocessing.util": (PID,),
    "multiprocess.util": (PID,),
    # What they draw is thrown away, or ends up in a docstring.
    "joblib._multiprocessing_helpers": (PID, GENERATOR),
    "scipy.stats._distribution_infrastructure": (ENTROPY,),
    # Names that have to be unique only within a process: keys for a module's attributes, and ids for links.
    "torch.distributed._composable.contract": (ENTROPY,),
    "rich.style": (DRAWS,),
    # They find out what this host has.
    "torch": (READS,),
    "psutil._pslinux": (PID,),
    "psutil._common": (READS,),
    "numpy.testing._private.utils": (PID, "subprocess.Popen"),
    "dateutil.tz.*": (READS,),
    "dill._dill": (READS, WRITES),
    "urllib3.util.connection": ("socket.__new__", "socket.bind"),
    # They look for their own prefixes, such as TQDM_.
    "tqdm.utils": (ALL_VARIABLES,),
    "fsspec.config": (ALL_VARIABLES,),
    "networkx.utils.backends": (ALL_VARIABLES,),
    # The folder is made again whenever it is needed.
    "torch._inductor.runtime.cache_dir_utils": ("os.mkdir",),
}
"""By the module that does them. `*` stands for any module of that package."""

KNOWN_THREADS = ("jemalloc_bg_thd",)  # of pyarrow's allocator, which does without it in a fork
KNOWN_FILES = (os.devnull, "/dev/urandom")  # that may be left open


def is_known(action: str, module: str) -> bool:
    return action in KNOWN_ACTIONS.get(module, KNOWN_ACTIONS.get(_any_in(module), ()))


def _any_in(module: str) -> str:
    return next((each for each in KNOWN_ACTIONS if each.endswith("*") and f"{module}.".startswith(each[:-1])), "")


def may_draw(package: str) -> bool:
    """A draw is noticed only afterwards, when it is known no more than which package was being imported."""
    return any(DRAWS in actions and name.partition(".")[0] == package for name, actions in KNOWN_ACTIONS.items())


def tidy() -> None:
    """In the template, once it has made its imports. It will not exit as Python does."""
    if folder := getattr(sys.modules.get(_INSTANTIATOR), "_TEMP_DIR", None):
        folder.cleanup()


def renew() -> None:
    """In a fork, once the generators of the `random` module are seeded anew: make what each process has of its own."""
    modules: dict[str, Any] = sys.modules
    if torch := modules.get("torch"):
        torch.default_generator.seed()  # the CPU's only: torch.seed() would reach for CUDA
    if hasattr(numpy_random := modules.get("numpy.random.mtrand"), "seed"):
        numpy_random.seed()  # type: ignore[union-attr]
    if hasattr(dummy := getattr(modules.get("sympy.core.symbol"), "Dummy", None), "_base_dummy_index"):
        dummy._base_dummy_index = dummy._prng.randint(10**6, 9 * 10**6)  # type: ignore[union-attr]
    for name in ("multiprocessing.process", "multiprocess.process"):
        if process := getattr(modules.get(name), "_current_process", None):
            process.authkey = os.urandom(32)
    if hasattr(hub := modules.get("transformers.utils.hub"), "SESSION_ID"):
        vars(hub)["SESSION_ID"] = modules["uuid"].uuid4().hex
    if old := getattr(modules.get(_INSTANTIATOR), "_TEMP_DIR", None):
        new = modules[_INSTANTIATOR]._TEMP_DIR = type(old)()
        modules[_INSTANTIATOR].INSTANTIATED_TEMPLATE_DIR_PATH = new.name
        sys.path[:] = [new.name if each == old.name else each for each in sys.path]
    if logging := modules.get("logging"):  # what %(relativeCreated)d counts from
        logging._startTime = time.time_ns() if isinstance(logging._startTime, int) else time.time()
    if threading := modules.get("threading"):
        threading.main_thread()._native_id = os.getpid()
