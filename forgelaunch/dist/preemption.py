"""Agreeing on when to stop."""

import signal
from collections.abc import Iterable

from forgelaunch.dist import bounded, votes
from forgelaunch.dist.bounded import CollectiveError, Deadline, Group


class PreemptionFlag:
    """Catches `signals`, and tells every rank at the same step.

    A signal reaches the ranks at different moments. One that acted on its own would start a
    collective checkpoint while another starts the next step, and both would wait for ever.
    """

    def __init__(
        self, signals: Iterable[int] = (signal.SIGUSR1, signal.SIGTERM), timeout_sec: float = 600, group: Group = None
    ) -> None:
        self._timeout_sec, self._group = Deadline(timeout_sec).seconds, group
        self._seen = self._agreed = False
        self._ballot: votes.Ballot | None = None
        self._earlier = {number: signal.signal(number, lambda *_: self.set()) for number in signals}

    def set(self) -> None:
        """Ask for a stop from this rank, as a signal does."""
        self._seen = True

    def should_stop(self) -> bool:
        """A collective: every rank must call it at the same point of each step. Once true, it stays true."""
        if not self._agreed and bounded.takes_part(self._group):
            try:
                deadline = Deadline(self._timeout_sec)
                if self._ballot is None or not self._ballot.is_for(self._group):
                    self._ballot = votes.ballot(self._group, deadline)
                self._agreed = self._ballot.any(self._seen, deadline)
            except (RuntimeError, TimeoutError) as error:
                raise CollectiveError(
                    f"the ranks could not agree on whether to stop ({bounded.first_line(error)})"
                ) from error
        return self._agreed or (self._seen and not bounded.takes_part(self._group))

    def close(self) -> None:
        """Give the signals their earlier handlers back."""
        for number, handler in self._earlier.items():
            signal.signal(number, handler)
