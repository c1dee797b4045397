"""What the nodes of a job prove to each other."""

import math
import time


class Tokens:
    """A secret, and for nodes that start themselves a public token too: the job's identity, which can be guessed.

    Hosts that share no home folder have different secrets, and must still be able to form a job. So the public token
    comes to count, but only once the nodes that know the secret have had time to take their places.
    """

    def __init__(
        self, secret: str, public: str = "", public_after_s: float = math.inf, if_shared_s: float = math.inf
    ) -> None:
        """`if_shared_s` takes the place of `public_after_s` once the home folder is known to be shared."""
        self.secret, self.public = secret, public
        self._began, self._public_after_s, self._if_shared_s = time.monotonic(), public_after_s, if_shared_s
        self.has_used_public = False

    @property
    def public_wait_s(self) -> float:
        """Until the public token counts. Infinite if it never will."""
        return max(0.0, self._began + self._public_after_s - time.monotonic())

    def note_other_host(self) -> None:
        """One has been let in. Unless that was by the public token, it shares the home folder."""
        if not self.has_used_public:
            self._public_after_s = max(self._public_after_s, self._if_shared_s)

    def end_join(self) -> None:
        """A job whose hosts share the secret takes in no stranger later."""
        if self._public_after_s >= self._if_shared_s and not self.has_used_public:
            self._public_after_s = math.inf
