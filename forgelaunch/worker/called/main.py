"""The script of `forgelaunch.launch`: it calls the function in a folder, and leaves the value there.

It has a folder to itself, since Python puts a script's folder first in the search path.
"""

# isort: off
import torch  # noqa: F401 (first, so that the start is warm)
import json
import linecache
import os
import sys
from pathlib import Path

import cloudpickle


def main(folder: Path) -> None:
    if not folder.is_dir():
        sys.exit(f"{folder} is not on this host. forgelaunch.launch needs XDG_STATE_HOME, or the home folder, shared.")
    about = folder.stat()
    if about.st_uid != os.geteuid() or about.st_mode & 0o077:
        sys.exit(f"{folder} is not this user's alone, so nothing in it is unpickled.")
    caller = json.loads((folder / "caller.json").read_text())
    sys.path[:] = dict.fromkeys([*caller["path"], *sys.path[1:]])
    linecache.cache.update({name: (0, None, lines, name) for name, lines in caller["cells"].items()})
    result = folder / f"value-{os.environ['RANK']}"
    function, arguments = cloudpickle.loads((folder / "call").read_bytes())
    value = function(*arguments)
    try:
        pickled = cloudpickle.dumps(value)
    except Exception as error:
        raise TypeError(f"the function has returned a value that cannot be sent back: {error}") from None
    result.write_bytes(pickled)


if __name__ == "__main__":
    main(Path(sys.argv.pop()))
