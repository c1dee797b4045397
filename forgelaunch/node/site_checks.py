"""The checks of a host that come before each attempt: the site's own commands, and room in the job's folders."""

import contextlib
import os
import shlex
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from forgelaunch import linux
from forgelaunch.control.orders import NodeConfig
from forgelaunch.diagnosis.fault import Fault, Faulted, FaultKind, Finding, about_host, has, host_fault, invariant
from forgelaunch.node.children import Children
from forgelaunch.node.pipes import OutputPipe
from forgelaunch.node.relay import Relay
from forgelaunch.text import ending_text, last_lines, masked_arguments
from forgelaunch.waiting import in_thread, wait_event

T = TypeVar("T")
FOLDER_S = 10.0
_LITTLE_BYTES = 64 << 20
_LAST_LINES = 10


async def run(config: NodeConfig, children: Children, relay: Relay, variables: Mapping[str, str]) -> None:
    """One after the other, since they may each want the GPUs. Raises Faulted at the first that fails."""
    for command in config.checks:
        words, pipe = shlex.split(command), OutputPipe(relay, None)
        shown = shlex.join(masked_arguments(words))[:200]
        try:
            child = children.spawn(words, folder=config.folder, variables=variables, output=(pipe.descriptor,) * 2)
        except OSError as error:
            pipe.close()
            said = invariant(f" cannot run the check `{shown}`: {error.strerror}.")
            raise Faulted(host_fault(FaultKind.HOST, config.host, said, "It must be on every host.")) from None
        try:
            has_ended = await wait_event(child.ended, config.check_timeout)
        finally:
            linux.send(-child.pid, signal.SIGKILL)
            output = pipe.text()
            pipe.close()
        if not has_ended or child.code:
            how = ending_text(child.code or 0) if has_ended else f"did not end in {config.check_timeout:g} s"
            fix = "Have the host looked at, or leave it out." if has_ended else "--check-timeout allows it longer."
            said = invariant(f" failed the check `{shown}`, which {how}.")
            raise Faulted(host_fault(FaultKind.CHECK, config.host, said, fix, last_lines(output, _LAST_LINES)))


async def in_folder(config: NodeConfig, read: Callable[[], T], warn: Callable[[Fault], None]) -> T:
    """`read` uses the working folder. A job waits for a disk that stalls, as under torchrun. A probe raises Faulted."""
    if "folder" not in config.skipped_checks:
        try:
            await in_thread(lambda: _look_into(config.folder), FOLDER_S)
        except TimeoutError:
            said = has(f"a working folder that gives no answer in {FOLDER_S:g} s: {config.folder}.")
            finding = Finding("folder", FaultKind.HOST, config.host, said, "Check that file system there.")
            if config.entry is None:
                raise Faulted(finding.fault()) from None
            warn(finding.warning())
    return await in_thread(read)


def lacking_room(config: NodeConfig) -> Iterator[Fault]:
    """Only warnings, since the job may write nothing there. This can block on a disk."""
    if "space" in config.skipped_checks:
        return
    temp = os.environ.get("TMPDIR") or tempfile.gettempdir()
    for what, path in (("working folder", config.folder), ("temp folder", temp)):
        with contextlib.suppress(OSError):
            disk = os.statvfs(path)
            if disk.f_flag & os.ST_RDONLY or not disk.f_blocks:  # some file systems give no size
                continue
            free = disk.f_bavail * disk.f_frsize
            if free < _LITTLE_BYTES or (disk.f_files and not disk.f_favail):
                lack = f"only {free >> 20} MiB free" if free < _LITTLE_BYTES else "no room for more files"
                yield about_host(
                    FaultKind.SPACE, config.host, has(f"{lack} in the {what}, {path}."), "Clear some space."
                )


def _look_into(folder: str) -> None:
    """A folder that is missing is refused elsewhere."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        next(entries, None)
