"""Running a short command of the system's under a deadline."""

import asyncio
import signal
import subprocess

from forgelaunch import linux
from forgelaunch.waiting import wait_for


async def output_of(*command: str, seconds: float) -> tuple[int, str]:
    """The status and the output of a short command. It is -1 if the command is missing or overdue."""
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
    except OSError as error:
        return -1, f"{command[0]}: {error.strerror}"
    try:
        output, _ = await wait_for(process.communicate(), seconds)
    except TimeoutError:
        return -1, f"{command[0]} gave no answer in {seconds:g} s"
    finally:
        if process.returncode is None:
            linux.send(-process.pid, signal.SIGKILL)
    return process.returncode or 0, output.decode(errors="replace").strip()
