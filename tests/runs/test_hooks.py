"""--on-event, --webhook and --metrics-file."""

import http.server
import json
import os
import re
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

SECRET = "T000/B000/s3cretpart"


@pytest.fixture
def webhook():
    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            post = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if post["event"] == "ended" and server.refusals:
                self.send_response(server.refusals.pop())
                self.send_header("Retry-After", server.retry_after)
            else:
                server.posts.append(post)
                self.send_response(server.status)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.posts, server.status, server.url = [], 200, f"http://127.0.0.1:{server.server_port}/{SECRET}"
        server.refusals, server.retry_after = [], "1"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def metrics(path):
    families = text_string_to_metric_families(path.read_text() if path.exists() else "")
    samples = (sample for family in families for sample in family.samples)
    return {each.labels.get("state", each.name.removeprefix("forgelaunch_")): each.value for each in samples}


def test_the_owner_is_told_of_the_start_a_restart_and_the_end_and_the_url_stays_secret(work, webhook):
    work.program("a hook", '#!/bin/sh\nwc -l <&0 >>lines; cat /dev/stdin >>"$1"\n')
    script = work.script('raise ValueError("<!channel> $(touch x) \\"é\\"")')
    hooks = ["--on-event='./a hook' 'told; once'", f"--webhook={webhook.url}", "--name=night"]
    launch = work.run(1, "--no-health", "--max-restarts=1", *hooks, script, env={"no_proxy": "*"}).ends(1)
    told = [json.loads(line) for line in (work.path / "told; once").read_text().splitlines()]
    assert (work.path / "lines").read_text().split() == ["1"] * len(told)
    for events in (told, webhook.posts):
        assert [each["event"] for each in events if each["event"] != "warning"] == ["started", "restart", "ended"]
        assert {(each["schema"], each["run_id"]) for each in events} == {(1, launch.report["run_id"])}
        assert '<!channel> $(touch x) "é"' in events[-1]["fault"]["summary"]
    assert webhook.posts[-1]["text"].startswith("night (")
    assert "&lt;!channel&gt;" in webhook.posts[-1]["text"]
    settings = work.forgelaunch("config", "--json", f"--webhook={webhook.url}").ends(0).out
    kept = [path.read_bytes().decode(errors="replace") for path in (work.path / "home").rglob("*") if path.is_file()]
    assert SECRET not in "".join([launch.err, settings, json.dumps(told), *kept])


@pytest.mark.parametrize("command", ["false", "no-such-hook", "yes", "sleep 999"])
def test_a_broken_hook_costs_one_warning(work, command):
    launch = work.run(1, "--no-health", f"--on-event={command}", work.script("")).ends(0)
    assert launch.err.count("The --on-event hook") == 1
    assert [each["kind"] for each in launch.report["warnings"]].count("hook") == 1
    work.await_no_process()


def test_a_busy_webhook_hears_the_end_and_no_secret_that_the_error_quotes(work, webhook):
    webhook.refusals = [503, 429]
    script = work.script("raise OSError(f\"{sys.argv} {os.environ['DATABASE_URL']} ftp://me:pw3@host pass-word-2\")")
    env = {"no_proxy": "*", "DATABASE_URL": "postgres://me:pass-word-2@db/runs"}
    launch = work.run(1, "--no-health", f"--webhook={webhook.url}", script, "--api-token", "pass-word-1", env=env).ends(
        1
    )
    assert ([each["event"] for each in webhook.posts], launch.report["warnings"]) == (["started", "ended"], [])
    stored = [path.read_text() for path in (work.path / "home").rglob("*.json*")]
    assert "postgres://***@db/runs" in webhook.posts[-1]["text"]
    assert not re.search("pass-word|pw3", "".join([json.dumps(webhook.posts), *stored]))


def test_a_webhook_that_asks_for_a_long_pause_hears_the_end(work, webhook):
    webhook.refusals, webhook.retry_after = [429], "11"
    work.run(1, "--no-health", f"--webhook={webhook.url}", work.script(""), env={"no_proxy": "*"}).ends(0)
    assert webhook.posts[-1]["event"] == "ended"


def test_a_refusing_webhook_and_an_unwritable_metrics_file_cost_a_warning_each(work, webhook):
    webhook.status = 404
    flags = [f"--webhook={webhook.url}", "--metrics-file=train.py/job.prom"]
    launch = work.run(1, "--no-health", *flags, work.script("sys.exit(3)"), env={"no_proxy": "*"}).ends(3)
    assert (launch.err.count("answered with status 404"), launch.err.count("cannot be written")) == (1, 1)
    assert SECRET not in launch.err


@pytest.mark.compiler
def test_the_metrics_follow_a_job_through_a_restart(work):
    script = work.script("""
        import torch
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        for _ in range(10):
            time.sleep(0.02); optimizer.step()
        assert ATTEMPT
        await_file("go")
    """)
    path = work.path / "job.prom"
    launch = work.run(1, "--no-health", "--max-restarts=1", "--metrics-file=job.prom", script)
    launch.until(lambda: metrics(path).get("steps_total") == 20)
    live = metrics(path)
    assert (live["running"], live["ok"], live["restarts_total"], live["spare_hosts"]) == (1, 0, 1, 0)
    assert live["step_duration_seconds"] >= 0.02
    assert 0 < live["goodput_ratio"] < 1
    assert os.path.getmtime(work.path / script) < live["last_progress_timestamp_seconds"]
    work.write("go", "")
    launch.ends(0)
    assert (metrics(path)["ok"], metrics(path)["running"], metrics(path)["steps_total"]) == (1, 0, 20)
    assert path.stat().st_mode & 0o004
