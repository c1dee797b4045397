"""What is said before a node is part of a job."""

from dataclasses import dataclass

from forgelaunch import __version__
from forgelaunch.protocol.fault import Fault, FaultKind, host_fault

PROTOCOL = 8


@dataclass(frozen=True)
class Hello:
    """A node's first words. Its shape never changes, so that any two versions can name each other."""

    protocol: int
    version: str
    hostname: str = ""
    slurm_name: str = ""
    """The scheduler's name for the host, whichever scheduler that is."""


@dataclass(frozen=True)
class Dial:
    """Tells a node that a scheduler started where its coordinator listens."""

    addresses: tuple[str, ...]
    port: int
    token: str
    seconds: float


@dataclass(frozen=True)
class Claim:
    """A follower asks for a place in the job."""

    host: str
    rank: int | None
    nodes: tuple[int, ...]
    instance: str
    version: str
    protocol: int = 0


@dataclass(frozen=True)
class Welcome:
    run_id: str


Handshake = Hello | Dial | Claim | Welcome


def version_fault(host: str, first_words: Hello | Claim) -> Fault | None:
    if (first_words.version, first_words.protocol) == (__version__, PROTOCOL):
        return None
    theirs = "another build of it" if first_words.version == __version__ else __version__
    said = f"has forgelaunch {first_words.version[:40]}, and this host has {theirs}."
    return host_fault(FaultKind.VERSION, host, said, "Install the same version on every host.")
