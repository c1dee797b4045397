"""The errors that users meet."""


class BadInput(Exception):
    """The user asked for something that cannot be done. The exit status is 2."""


class JobFailed(RuntimeError):
    """What `forgelaunch.launch` raises. `report` is as in report.json, or empty if the launch was refused."""

    def __init__(self, verdict: str, report: dict[str, object]) -> None:
        super().__init__(verdict, report)
        self.verdict, self.report = verdict, report

    def __str__(self) -> str:
        return self.verdict
