"""Commands that run Python inside --node-prefix, or inside an image that srun enters."""

import os
import sys

from forgelaunch.settings.schema import Settings
from forgelaunch.starters.headstart import NODE_MODULE, node_folder

NOT_FOUND = 127
FIX = "Check --node-prefix and --srun-arg, and that the image has forgelaunch. --python names its interpreter."
# The shell gets everything as arguments: a folder, the modules that are needed, the launcher's PATH and interpreter,
# --python, and then the interpreter's own. An image brings a PATH of its own, and then its interpreter is preferred.
# A prefix such as numactl does not.
_FIND_INTERPRETER = (
    'cd "$1" 2>/dev/null || cd /; modules=$2 ours=$4 named=$5 first=; [ "$PATH" = "$3" ] && first=$ours; shift 5; '
    'for python in "$first" "$named" python3 python "$ours"; do '
    '"$python" -c "import $modules" </dev/null >/dev/null 2>&1 && exec "$python" "$@"; '
    "done; "
    f'echo "none of these can import $modules there:" $named python3 python $ours >&2; exit {NOT_FOUND}'
)


def node_command(settings: Settings, *arguments: str) -> list[str]:
    modules = "forgelaunch, netifaces, psutil"
    return _inside(settings, node_folder(), modules, sys.executable, ["-m", NODE_MODULE, *arguments])


def python_with(module: str, settings: Settings, *arguments: str) -> list[str]:
    """The workers' interpreter, as far as this host can tell."""
    if not settings.node_prefix:
        return [settings.interpreter(), *arguments]
    return _inside(settings, os.getcwd(), module, settings.interpreter(), list(arguments))


def _inside(settings: Settings, folder: str, modules: str, ours: str, arguments: list[str]) -> list[str]:
    choices = [os.environ.get("PATH", ""), ours, settings.interpreter() if settings.python else ""]
    return [*settings.prefix_words(), "sh", "-c", _FIND_INTERPRETER, "sh", folder, modules, *choices, *arguments]
