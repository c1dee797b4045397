"""Any sequence of faults, pauses and signals, against a model of what the user was promised."""

import signal

import hypothesis
import scripted
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from support import read_event

from forgelaunch.protocol.report import Report, Status
from forgelaunch.runs.events import report_after

which = st.integers(0, 5)
moments = st.sampled_from([0.01, 0.4, 3, 20])


class Jobs(RuleBasedStateMachine):
    world = None

    @initialize(size=st.integers(1, 3), spares=st.integers(0, 2), restarts=st.integers(0, 2), elastic=st.booleans())
    def launch(self, size, spares, restarts, elastic):
        shape = {"least": 1, "most": size + 1, "elastic": True} if elastic else {"spares": spares}
        nodes = size if elastic else size + spares
        self.world = scripted.World(nodes, max_restarts=restarts, orphan_timeout=120, join_timeout=30, **shape)
        self.world.launch().trains()
        self.guilty, self.interrupted = set(), False

    def pick(self, nodes, index):
        return nodes[index % len(nodes)] if nodes and not self.world.is_over else None

    def alive(self):
        return [node for node in self.world.nodes if not node.down and node.channel]

    @rule(index=which, error=st.sampled_from(["ValueError: bad batch", "OSError: no shard"]), then=moments)
    def a_rank_raises(self, index, error, then):
        if (node := self.pick(self.world.training, index)) and not node.stalled:
            self.guilty.add(node.name)
            node.raises(error)
        self.world.wait(then)

    @rule(index=which, how=st.sampled_from(["is_killed", "goes_dark"]), then=moments)
    def a_host_is_lost(self, index, how, then):
        if node := self.pick(self.alive(), index):
            self.guilty.add(node.name)
            getattr(node, how)()
        self.world.wait(then)

    @rule(index=which)
    def the_next_gate_fails(self, index):
        if node := self.pick(self.alive(), index):
            self.guilty.add(node.name)
            node.gate_failures = 2

    @rule(index=which, seconds=st.sampled_from([2, 20, 40]))
    def a_supervisor_freezes(self, index, seconds):
        if node := self.pick(self.alive(), index):
            node.freezes()
            self.world.wait(seconds)
            node.thaws()
            self.world.wait(2)

    @rule(index=which, seconds=st.sampled_from([0, 5]))
    def a_node_is_slow(self, index, seconds):
        if node := self.pick(self.alive(), index):
            node.inspect_s = node.stop_s = node.prepare_s = seconds

    @rule(link=st.sampled_from(["ok", "dropped"]), then=moments)
    def a_node_comes(self, link, then):
        if self.world.shape.ranks_on_arrival and not self.world.is_over:
            node = self.world.newcomer(link=link)
            self.guilty.update([node.name] if link != "ok" else [])
        self.world.wait(then)

    @rule(then=moments)
    def a_notice_comes(self, then):
        self.world.notice(signal.SIGUSR1)
        self.world.wait(then)

    @rule(chance=st.integers(0, 3), then=moments)
    def the_user_interrupts(self, chance, then):
        if chance == 3 and not self.world.is_over:
            self.interrupted = True
            self.world.signal(signal.SIGINT)
        self.world.wait(then)

    def teardown(self):
        if self.world:
            try:
                self.check(self.run_to_the_end())
            finally:
                self.world.close()

    def run_to_the_end(self):
        """The script finishes as soon as all its ranks train."""
        world = self.world

        def is_over():
            attempt = world.job.attempt
            if attempt and {node.name for node in attempt.nodes} == {n.name for n in world.training if not n.stalled}:
                for node in world.training:
                    node.exits(0)
            return world.is_over

        world.until(is_over)
        return world.ends().outcome

    def check(self, outcome):
        world, last = self.world, self.world.report.attempts[-1]
        all_finished = world.finished[last.attempt] == set(last.hosts)
        assert all_finished if outcome.exit_code == 0 else self.interrupted or not all_finished

        faults = [*outcome.faults, *(each.fault for each in world.report.attempts if each.fault)]
        assert {host for fault in faults for host in fault.hosts} <= self.guilty
        if not self.guilty and not self.interrupted:
            assert outcome.exit_code == 0

        if outcome.exit_code and not self.interrupted:
            failed = {node.name for node in world.cluster.roster.failed}
            fit = {node.name for node in self.alive() if node.link == "ok"} - failed
            restarts = max((each.restarts for each in world.events_named("restart")), default=0)
            assert restarts == world.settings.max_restarts or len(fit) < world.shape.least
            culprits = {host for fault in outcome.faults for host in fault.exclude}
            assert not culprits or len(fit - culprits) < world.shape.least

        replayed = Report(status=Status.RUNNING)
        for record in world.records:
            replayed = report_after(replayed, read_event(record.to_line()))
        assert replayed == world.report


TestJobs = Jobs.TestCase
TestJobs.settings = hypothesis.settings(stateful_step_count=8)
