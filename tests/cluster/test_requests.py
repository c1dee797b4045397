"""Replies that come late, with scripted nodes."""

from forgelaunch.protocol import orders


def test_answers_that_keep_coming_are_awaited_past_the_deadline_and_a_straggler_is_not(world):
    job, answers = world(6).launch().trains(), {}
    for node, delay in zip(job.nodes, (0, 2.5, 3.2, 3.9, 4.6, 9), strict=True):
        node.inspect_s = delay

    async def ask():
        asked = dict.fromkeys(job.cluster.roster.nodes, orders.Inspect(False))
        answers.update(await job.cluster.connections.ask(asked, 3, wait_for_silent=False))

    job.keep(ask())
    job.wait(7)
    assert [node.name for node in answers] == ["n0", "n1", "n2", "n3", "n4"]


def test_a_late_reply_does_not_answer_the_next_request(world):
    job = world(1).launch().trains()
    node, answers = job.nodes[0], []

    async def ask_twice():
        for delay in (4, 2):
            node.inspect_s, node.ticks = delay, 100 * delay
            asked = {job.cluster.roster.nodes[0]: orders.Inspect(False)}
            answers.append(await job.cluster.connections.ask(asked, 3, wait_for_silent=False))

    job.keep(ask_twice())
    job.wait(10)
    assert answers[0] == {}
    assert [reply.snapshots[0].progress.ticks for reply in answers[1].values()] == [201]
