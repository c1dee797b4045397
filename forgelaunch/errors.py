"""The errors that end in a message rather than a traceback."""

from forgelaunch.diagnosis.fault import Fault


class BadInput(Exception):
    """The user asked for something that cannot be done. The exit status is 2."""


class Faulted(Exception):
    """The work cannot go on, for the reasons given."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__(*faults)
        self.faults = faults
