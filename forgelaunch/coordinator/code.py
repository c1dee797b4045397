"""The code and the packages that an attempt runs: whether they differ between its hosts, or from the last attempt's."""

import contextlib
import math
from collections.abc import AsyncIterator, Mapping

from forgelaunch import __version__
from forgelaunch.cluster.attempt import Attempt
from forgelaunch.diagnosis import machines
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.protocol.report import Provenance
from forgelaunch.text import listed


class CodeWatch:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._events = attempt, attempt.cluster.events
        self._has_compared = False
        ready = attempt.nodes[0].ready
        self._record(
            ready.code, {"forgelaunch": __version__, "torch": ready.software.torch, "nccl": ready.software.nccl}
        )

    @contextlib.asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """For as long as the attempt's script runs."""
        task = self._attempt.cluster.tasks.start(self._await_imports())
        try:
            yield
        finally:
            task.cancel()
        self._compare()

    async def _await_imports(self) -> None:
        attempt = self._attempt
        await attempt.cluster.until(lambda: len(attempt.imports) == len(attempt.nodes), math.inf)
        self._compare()

    def _compare(self) -> None:
        """What the ranks have imported. The checks before the start knew only the imports at the script's top."""
        attempt = self._attempt
        if self._has_compared or not attempt.imports:
            return
        self._has_compared, first = (
            True,
            next(attempt.imports[node] for node in attempt.nodes if node in attempt.imports),
        )
        self._record(first.code, {"python": first.python, **first.packages})
        checked = {path for node in attempt.nodes for path in node.ready.code}
        digests = {
            node.name: {path: digest for path, digest in each.code.items() if path not in checked}
            for node, each in attempt.imports.items()
        }
        for warning in () if "mismatch" in attempt.cluster.settings.skip_check else machines.other_code(digests):
            self._events.warn(warning)

    def _record(self, code: Mapping[str, str], versions: Mapping[str, str]) -> None:
        known, at_start = self._events.report.provenance or Provenance(), self._attempt.nodes[0].ready.code
        # A file that is edited while the script starts is news only for the next attempt.
        code = {path: at_start.get(path, digest) for path, digest in code.items()}
        if changed := [path for path, digest in code.items() if known.code.get(path, digest) != digest]:
            summary = f"The code has changed since the last attempt, and attempt {self._attempt.number} runs the new"
            self._events.warn(Fault(FaultKind.CHANGED, f"{summary} {listed(changed)}."))
        versions = known.versions | {name: version for name, version in versions.items() if version}
        self._events.add_provenance(code=known.code | code, versions=versions)
