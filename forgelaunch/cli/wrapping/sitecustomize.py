"""Under `forgelaunch wrap`, every interpreter loads this file. One that is about to be torchrun becomes forgelaunch."""

import importlib
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_MAIN = "import sys; sys.path[:] = filter(None, sys.path); from forgelaunch.cli.main import main; main()"


def _is_torchrun() -> bool:
    """At this point `python -m` has yet to put the module's name in sys.argv."""
    words, whole = list(getattr(sys, "argv", [""])), list(getattr(sys, "orig_argv", []))
    if words[0] == "-m":
        return whole[-len(words) :][:1] == ["torch.distributed.run"]
    return os.path.basename(str(words[0])) == "torchrun"


def _become_forgelaunch() -> None:
    """Nothing of the wrapping is left, so a torchrun that a worker calls is stock."""
    variables = dict(os.environ)
    python = variables.pop("FORGELAUNCH_WRAP")
    for name in ("PATH", "PYTHONPATH"):
        kept = [each for each in variables.pop(name, _HERE).split(os.pathsep) if each != _HERE]
        if kept:
            variables[name] = os.pathsep.join(kept)
    os.execve(python, [python, "-c", _MAIN, "as-torchrun", sys.executable, *sys.argv[1:]], variables)


if _is_torchrun() and os.path.exists(os.environ.get("FORGELAUNCH_WRAP", "")):
    _become_forgelaunch()
# Now the `sitecustomize` that Python would have found. If there is none, it expects the error.
sys.path[:] = [each for each in sys.path if each != _HERE]
sys.modules.pop("sitecustomize")
importlib.import_module("sitecustomize")
