"""`forgelaunch wrap`: a command whose every torchrun becomes `forgelaunch run`.

The folder `wrapping` goes first in PYTHONPATH, where its sitecustomize takes over any interpreter that starts as
torchrun, even after `conda activate`. It also goes first in PATH, for a script that sets its own PYTHONPATH.
"""

import os
import shutil
import signal
import sys
from typing import NoReturn

from forgelaunch.cli import arguments
from forgelaunch.errors import BadInput

_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "wrapping")


def wrap(words: list[str]) -> NoReturn:
    from forgelaunch.worker.handoff import gives_a_default_path

    command = words[1:] if words[0] == "--" else words
    if not command or command[0].startswith("-"):
        raise BadInput("wrap takes a command, and no options. Give settings as FORGELAUNCH_ variables, or in a file")
    if not (program := shutil.which(command[0])):
        how = f"./{command[0]}" if os.access(command[0], os.X_OK) else f"bash {command[0]}"
        hint = f"; try `forgelaunch wrap {how}`" if os.path.isfile(command[0]) else ""
        raise BadInput(f"there is no program {command[0]}{hint}")
    variables = {**os.environ, "FORGELAUNCH_WRAP": sys.executable}
    keeps_path = not variables.get("PYTHONPATH") and gives_a_default_path([program, *command[1:]])
    for name in ("PATH",) if keeps_path else ("PATH", "PYTHONPATH"):
        variables[name] = os.pathsep.join(filter(None, [_FOLDER, variables.get(name)]))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    os.execve("/usr/bin/env", ["env", "--", *command], variables)  # it also runs a script with no #! line


def run_as_torchrun(words: list[str]) -> NoReturn:
    """`words` are torchrun's interpreter and its arguments. What no setting says is as under torchrun."""
    from forgelaunch.cli import run
    from forgelaunch.settings import layers

    python, line = words[0], arguments.split(words[1:])
    if not line.understood:  # such as --help
        os.execv(python, [python, "-m", "torch.distributed.run", *words[1:]])
    given = layers.resolve(line.flags, None, os.environ).settings
    defaults = {} if given.hosts or given.hostfile else {"nnodes": "1", "nproc_per_node": "1"}
    defaults |= {} if python == sys.executable else {"python": python}
    flags = {name: value for name, value in defaults.items() if getattr(given, name) is None} | line.flags
    sys.exit(run.run(flags, None, line.rest))
