"""What the nodes of a job prove to each other."""

import math
import time

_APART_S = 3.0  # about as long as torch's import, which runs meanwhile
_SHARED_S = 300.0


class Tokens:
    """A secret, and for nodes that start themselves a public token too: the job's identity, which can be guessed.

    Hosts that share no home folder have different secrets, and must still be able to form a job. So the public token
    comes to count, but only once the nodes that know the secret have had time to take their places.
    """

    def __init__(self, secret: str, public: str = "", public_after_s: float = math.inf) -> None:
        self.secret, self.public = secret, public
        self._began, self._public_after_s = time.monotonic(), public_after_s
        self.has_used_public = False

    @classmethod
    def from_home(cls, secret: str, public: str, *, is_on_network_disk: bool) -> "Tokens":
        return cls(secret, public, _SHARED_S if is_on_network_disk else _APART_S)

    @property
    def public_wait_s(self) -> float:
        """Until the public token counts. Infinite if it never will."""
        return max(0.0, self._began + self._public_after_s - time.monotonic())

    def note_shared_home(self) -> None:
        """Another host has proved the secret."""
        if not self.has_used_public:
            self._public_after_s = max(self._public_after_s, _SHARED_S)

    def end_join(self) -> None:
        """A job whose hosts share the secret takes in no stranger later."""
        if self._public_after_s >= _SHARED_S and not self.has_used_public:
            self._public_after_s = math.inf
