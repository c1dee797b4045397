"""The file that the job's interpreter is started on: `boot.py ROLE DESCRIPTOR`.

It loads this copy of forgelaunch by its path, so the job's environment need not have it installed.
"""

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

    from forgelaunch.worker import handoff, protocol

    role, descriptor = sys.argv[1], int(sys.argv[2])
    if role in ("template", "base", "keeper"):
        from forgelaunch.worker import template
        from forgelaunch.worker.import_guard import ImportGuard

        worker, ahead = template.serve(role, descriptor)  # returns only in a warm worker
        handoff.run(worker, ImportGuard(ahead, worker.rank, worker.inbox))
        return
    order = protocol.read_order(descriptor)
    assert isinstance(order, protocol.ForkWorker)
    if role == "gate":
        from forgelaunch.worker import gate

        gate.run(order, int(sys.argv[3]))
    handoff.run(order, None)


if __name__ == "__main__":
    main()
