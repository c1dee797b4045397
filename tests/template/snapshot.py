"""What a process holds in its modules, and what else it has of its own. A test's script calls `save` after its imports.

It knows nothing of how forgelaunch observes an import, so that it can find what that misses.
"""

import json
import os
import random
import re
import sys
import threading
import types

PLAIN = (int, float, str, bytes, bool, type(None))


def values(holder, path, depth, seen):
    """Of a module's names, of its classes' and its objects' attributes, and of small containers."""
    # A library's handle is on the heap, which lies low in an interpreter that is not position-independent.
    if type(holder) is int and (1 << 46 < holder < 1 << 48 or path.endswith("._handle")):
        yield path, "an address"
    elif type(holder) in PLAIN:
        yield path, re.sub(r"0x[0-9a-f]{8,}", "", ascii(holder))[:2000]
    elif id(holder) in seen or depth < 0 or issubclass(type(holder), types.ModuleType | types.FunctionType):
        return
    elif issubclass(type(holder), random.Random) and type(holder) is not random.SystemRandom:
        yield path, str(hash(holder.getstate()[1]))
    elif type(holder).__module__.startswith("numpy.random") and type(holder).__name__ in ("RandomState", "Generator"):
        yield path, holder.bytes(8).hex()
    elif type(holder).__name__ == "Generator" and hasattr(holder, "initial_seed"):
        yield path, str(holder.initial_seed())
    elif type(holder) is list and len(holder) < 20 and all(type(each) is str for each in holder):
        yield path, ascii(sorted(holder))
    elif issubclass(type(holder), bytes):
        yield path, holder.hex()
    else:
        seen = seen | {id(holder)}
        try:
            attributes = dict(object.__getattribute__(holder, "__dict__"))
        except (AttributeError, TypeError):
            return
        for name, value in attributes.items():
            yield from values(value, f"{path}.{name}", depth - 1, seen)


def save(path):
    found = {}
    for module_name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType):
            for name, value in list(object.__getattribute__(module, "__dict__").items()):
                is_foreign = issubclass(type(value), type) and vars(value).get("__module__") != module_name
                found.update(() if is_foreign else values(value, f"{module_name}.{name}", 1, frozenset()))
    with open("/proc/self/maps") as maps:
        shared = [line.split()[-1] for line in maps if line.split()[1].endswith("s") and "/dev/shm" in line]
    own = {
        "descriptors": sorted(os.listdir("/proc/self/fd")),
        "threads": [each.name for each in threading.enumerate()],
        "shared memory and locks": shared,
        "variables": {name: value for name, value in os.environ.items() if name.startswith(("KMP_", "TORCHINDUCTOR"))},
    }
    with open(f"{path}.{os.environ['RANK']}", "w") as file:
        json.dump({"values": found, "own": own, "modules": list(sys.modules)}, file)
