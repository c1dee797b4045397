"""The file that the job's interpreter is started on: `boot.py ROLE ARGUMENT...`.

It loads this copy of forgelaunch by its path, so the job's environment need not have it installed.
"""

import gc
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.realpath(__file__))


def load_package() -> None:
    spec = importlib.util.spec_from_file_location("forgelaunch", os.path.join(os.path.dirname(_HERE), "__init__.py"))
    assert spec and spec.loader
    sys.modules["forgelaunch"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def main() -> None:
    if sys.path and os.path.realpath(sys.path[0]) == _HERE:
        del sys.path[0]
    load_package()

    role, arguments = sys.argv[1], sys.argv[2:]
    if role == "template":
        gc.disable()  # until the imports are over
        from forgelaunch.template import server

        server.run(int(arguments[0]), arguments[1])
    elif role == "health-check":
        from forgelaunch.protocol import local
        from forgelaunch.template import health_check

        order = local.read_message(int(arguments[0]))
        assert isinstance(order, local.ForkHealthCheck)
        health_check.run(order, int(arguments[1]))
    else:
        from forgelaunch.template import start

        (start.call_from_new_process if role == "worker" else start.run_cold)(arguments[0])


if __name__ == "__main__":
    main()
