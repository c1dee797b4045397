"""How long a host file and a settings file take at their stated limits. No host is contacted."""

import ipaddress
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path

from benchkit import FORGELAUNCH, heading, row, start, workspace

HOSTS, HOST_FILE_BYTES, SETTINGS_BYTES = 100_000, 32 << 20, 1 << 20
NAMES = [f"node{number:06}" for number in range(HOSTS)]


def filled(lines: Iterable[str], size: int, head: str = "") -> str:
    return (head + "\n".join(lines) + "\n")[:size].rpartition("\n")[0] + "\n"


EACH_ON_A_LINE = "".join(f"{name} slots=4096\n" for name in NAMES)
CASES = {
    "100,000 hosts of 4,096 slots": (EACH_ON_A_LINE, ""),
    "32 MiB of hosts, repeated for each slot": (
        filled((f"{name}\n" * 30 + name for name in NAMES), HOST_FILE_BYTES),
        "",
    ),
    "100,000 addresses": ("".join(f"{ipaddress.ip_address('10.0.0.1') + each}\n" for each in range(HOSTS)), ""),
    "1 MiB of variables": ("a\n", filled((f"V{number} = 1" for number in range(10**5)), SETTINGS_BYTES, "[env]\n")),
    "100,000 hosts, and 1 MiB of their interfaces": (
        EACH_ON_A_LINE,
        filled((f'{name} = "ib0"' for name in NAMES), SETTINGS_BYTES, "[interfaces]\n"),
    ),
    "100,000 hosts, and 1 MiB that excludes some": (EACH_ON_A_LINE, f'exclude = "{",".join(NAMES[:95_000])}"'),
    "100,000 hosts, and 1 MiB of patterns to send over ssh": (
        EACH_ON_A_LINE,
        "forward_env = [" + ",".join(f'"V{number}_*"' for number in range(95_000)) + "]",
    ),
}

if __name__ == "__main__":
    with workspace():
        Path("train.py").touch()
        heading("input", "seconds for `run --dry-run`")
        for name, (hosts, settings) in CASES.items():
            Path("hostfile").write_text(hosts)
            Path("forgelaunch.toml").write_text(settings)
            began = time.monotonic()
            launch = start(FORGELAUNCH, "run", "--dry-run", "--hostfile=hostfile", "train.py", stderr=subprocess.PIPE)
            errors = launch.communicate()[1]
            row(name, errors[-200:] if launch.returncode else f"{time.monotonic() - began:.1f}")
