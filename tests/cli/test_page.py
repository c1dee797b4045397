"""`forgelaunch report`, in a real browser."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright
from support import ROOT, TRAINS_UNTIL_GO

from forgelaunch.cli import page
from forgelaunch.coordinator.course import Course
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.protocol.report import NodeReport, Performance, RankPerformance, Report, Status
from forgelaunch.runs.paths import RunPaths

MARKUP = "<img src=x onerror=\"document.title='taken'\"></pre>"
CONTRAST = """() => {
    const light = colour => colour.match(/\\d+/g).slice(0, 3).reduce((sum, each) => sum + Number(each), 0) / 765;
    const style = getComputedStyle(document.body);
    return light(style.backgroundColor) - light(style.color);
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        # No name resolves, so the browser's own calls go nowhere.
        yield playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


def opened(browser, path):
    """On a phone, in the dark. It must fit, and ask for nothing else."""
    tab, requests = browser.new_page(viewport={"width": 360, "height": 700}, color_scheme="dark"), []
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(path.as_uri())
    assert (requests, tab.evaluate("document.documentElement.scrollWidth")) == ([path.as_uri()], 360)
    assert path.stat().st_size < 2_000_000
    return tab


def large_report(size):
    course, odd = Course(), size // 3
    for second in range(1, 5000, 10):
        course.add(second, 0.5, {str(rank): (1000 + second * (rank == odd)) << 20 for rank in range(size)})
    waits = (0.02 if rank == odd else 0.3 for rank in range(size))
    ranks = tuple(
        RankPerformance(at, f"node{at // 8}", 9, 0.5, 1 - wait, wait, 0, 1 << 30) for at, wait in enumerate(waits)
    )
    nodes = tuple(NodeReport(f"node{number}", 8) for number in range(size // 8))
    performance = Performance(ranks=ranks, course=tuple(course.moments))
    return Report(
        status=Status.OK, exit_code=0, run_id="a", started=1.0, ended=5000.0, nodes=nodes, performance=performance
    )


@pytest.mark.parametrize("size", [8, 4096])
def test_the_odd_rank_stands_out_in_light_and_dark(browser, tmp_path, size):
    (path := tmp_path / "page.html").write_text(page.render(large_report(size), RunPaths(tmp_path)))
    tab = opened(browser, path)
    assert [row.split()[0] for row in tab.locator("tr.odd").all_inner_texts()] == [str(size // 3)]
    assert (tab.locator("polyline.odd").count(), tab.locator("mark").inner_text()) == (1, f"rank {size // 3}")
    assert 250 < tab.locator("polyline.odd").bounding_box()["width"] < 360
    assert tab.evaluate(CONTRAST) < -0.7
    tab.emulate_media(color_scheme="light")
    assert tab.evaluate(CONTRAST) > 0.7


def test_a_flood_of_long_warnings_still_fits(tmp_path):
    warnings = tuple(Fault(FaultKind.HANG, f"number {number}", detail="<é" * 40_000) for number in range(200))
    text = page.render(replace(large_report(8), warnings=warnings), RunPaths(tmp_path))
    assert (len(text) < 2_000_000, "number 199" in text) == (True, True)


def test_a_run_is_shown_live_and_ended_with_what_was_run_and_no_secret_or_markup(work, browser):
    body = f"""
import numpy
print({MARKUP!r}, "the key is", sys.argv[2], {{"hf_token": "abcdefgh"}})
if not ATTEMPT:
    with open(__file__, "a") as file:
        print("# edited", file=file)
    dist.barrier()
    sys.exit(1)
{TRAINS_UNTIL_GO.replace('"x" * 100', "sys.argv[2]")}
if RANK == 1:
    raise ValueError({MARKUP!r})
"""
    script, git = work.script(body, join=True), ["git", "-C", work.path, "-c", "user.name=a", "-c", "user.email=a@b"]
    for words in (["init", "-q"], ["add", script], ["commit", "-qm", "first"]):
        subprocess.run([*git, *words], check=True)
    commit = subprocess.run([*git, "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    launch = work.run(2, "--max-restarts=1", script, "--api-key", "s3cret-value")
    work.await_steps(launch, 5)
    work.forgelaunch("report", "--output", "live.html").ends(0)
    assert re.search(r"last lines:\s+step \d+ \*\*\*", work.forgelaunch("status").ends(0).out)
    work.write("go", "")
    known = launch.ends(1).report["provenance"]
    assert (known["git_commit"], known["settings"]["max_restarts"]) == (commit, "1")
    assert {"python", "torch", "numpy", "forgelaunch"} <= known["versions"].keys()
    assert re.search(r"code has changed.*train\.py", launch.err)
    live, ended = work.path / "live.html", work.path / work.forgelaunch("report").ends(0).out.strip()
    assert "Stack of rank" in opened(browser, live).inner_text("body")
    tab = opened(browser, ended)
    text = tab.inner_text("body")
    assert text.index(f"raised ValueError: {MARKUP}") < text.index("Attempts") < text.index(commit)
    assert (tab.locator("img").count(), tab.locator(".timeline .failed").count()) == (0, 2)
    assert not re.search("s3cret|abcdefgh", live.read_text() + ended.read_text())


@pytest.mark.parametrize("release", ["7ee8767", "70f3ccc"])
def test_runs_of_earlier_releases_open(work, browser, release):
    folders = sorted((ROOT / "tests/compatibility" / release / "runs").iterdir())
    assert folders
    for folder in folders:
        work.forgelaunch("report", folder, "--output=old.html").ends(0)
        old, text = (
            json.loads((folder / "report.json").read_text()),
            opened(browser, work.path / "old.html").inner_text("body"),
        )
        assert old["status"] in text
        assert "rank 0 trains in attempt" in text
        assert not old["fault"] or old["fault"]["summary"].splitlines()[0] in text
