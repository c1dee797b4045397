"""An error in the watch costs a warning, and the script never sees it."""

import pytest


@pytest.mark.internal_error
def test_an_error_that_the_watch_meets_again_and_again_is_told_once_and_the_job_goes_on(work):
    script = work.script("""
        sys.modules["forgelaunch.worker.private"].groups = lambda: 1 / 0
        await_file("go")
    """)
    launch = work.run(1, "--no-health", script)
    launch.sees("had an error of its own in a rank's watch: ZeroDivisionError")
    work.write("go", "")
    assert [each["kind"] for each in launch.ends(0).report["warnings"]] == ["internal"]
