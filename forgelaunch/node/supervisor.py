"""A node's main loop: it carries out the coordinator's orders, and cleans up however it ends."""

import asyncio
import os
import signal
from collections.abc import Coroutine
from typing import Any

from forgelaunch import linux
from forgelaunch.control import messages as m
from forgelaunch.control.channel import HEARTBEAT_S, Channel, ChannelClosed
from forgelaunch.diagnosis.fault import Fault, host_fault
from forgelaunch.errors import Faulted
from forgelaunch.network import links
from forgelaunch.network.knock import knock
from forgelaunch.node import environment, inventory
from forgelaunch.node.attempt import Attempt, Site
from forgelaunch.node.children import Children
from forgelaunch.node.scratch import Scratch
from forgelaunch.node.streams import Relay
from forgelaunch.node.template import Template
from forgelaunch.worker.protocol import Remark, Surveyed


class Supervisor:
    def __init__(self, channel: Channel, job: m.Job) -> None:
        self._channel, self._job, self._send = channel, job, channel.send
        self._relay = Relay(channel.send)
        self._terminal = job.terminal
        self._site: Site | None = None
        self._ready: m.Ready | None = None
        self._attempt: Attempt | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping: asyncio.Task[None] | None = None
        self._forced = False
        self._leave: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def serve(self) -> None:
        self._spawn(self._listen())
        self._spawn(self._keep_heartbeat())
        scratch = None
        try:
            scratch = Scratch()
            await self._settle_in(scratch)
        except Faulted as error:
            self._send(m.Unfit(error.faults[0]))
        except OSError as error:
            self._send(m.Unfit(host_fault("host", self._job.host, f"{self._job.host} cannot set the job up: {error}")))
        try:
            await self._leave
            if self._attempt and self._stopping:
                await self._stopping
                await self._close()
        finally:
            if self._site:
                self._site.template.discard()
            linux.kill_descendants()
            if scratch:
                scratch.remove()
            await self._channel.close()

    def on_signal(self, number: int) -> None:
        self._send(m.Signalled(number))
        if number == signal.SIGKILL:
            self._stop(number, 0)
        if number not in linux.NOTICE_SIGNALS:
            self._quit(number)

    async def _settle_in(self, scratch: Scratch) -> None:
        job = self._job
        built = environment.build(job, os.environ)
        inventory.check_present(job, built.variables)
        machine = inventory.machine(built)
        children = Children(scratch, self._take_report)
        template = Template(job, built, children, self._relay, self._send)
        self._site = Site(job, built, scratch, children, template, self._relay, self._send)
        if not job.without_torch:
            template.warm_up()  # the slowest step, so the network is checked while it runs
        for warning in built.warnings:
            self._send(m.Warn(warning))
        if scratch.refused:
            summary = f"{job.host} has a link or another user's folder at {scratch.refused}, so it is not used."
            self._send(m.Warn(Fault("host", summary, "Have it removed.", hosts=(job.host,))))
        self._responder = links.Responder(patience_s=60)
        await self._responder.start()
        offer, port, key = inventory.offer(job, built), self._responder.port, self._responder.key
        self._send(
            m.Inventory(
                linux.namespace_id("net"), offer, port, key, machine, template.workers, job.stdin == "inherited"
            )
        )

    async def _listen(self) -> None:
        try:
            while True:
                self._obey(await self._channel.receive())
        except ChannelClosed:
            self._abandoned()

    async def _keep_heartbeat(self) -> None:
        patience = self._job.heartbeat_timeout
        while patience is None or self._channel.silent_beats * HEARTBEAT_S <= patience:
            self._send(m.Pulse(self._attempt.progress() if self._attempt else {}))
            await asyncio.sleep(HEARTBEAT_S)
            self._channel.silent_beats += 1
        host = self._job.host
        self._send(m.Unfit(host_fault("lost", host, f"{host} has heard nothing from the launcher for {patience:g} s.")))
        self._abandoned()

    def _obey(self, order: object) -> None:
        attempt = self._attempt
        match order:
            case m.Credit(size):
                self._relay.credit(size)
            case m.CheckLinks() | m.Knock():
                self._spawn(self._check(order))
            case m.Prepare(workers):
                self._spawn(self._prepare(workers))
            case m.Start() if self._site and self._ready and not self._leave.done():
                self._attempt, self._stopping = Attempt(self._site, order, self._ready, self._terminal), None
            case m.Trial() if attempt and not self._leave.done():
                self._stopping = None
                attempt.run_trial(order)
            case m.Release() if attempt:
                attempt.release()
            case m.Inspect(thorough):
                self._spawn(self._inspect(thorough))
            case m.Kill(rank) if attempt and rank in attempt.ranks:
                attempt.ranks[rank].kill()
            case m.Notify(number) if attempt:
                attempt.notify(number)
            case m.Input(data) if attempt:
                attempt.type_in(data)
            case m.Terminal():
                self._resize(order)
            case m.Stop(number, seconds):
                self._stop(number, seconds)
            case m.Close():
                self._spawn(self._close())
            case m.Quit(number):
                self.on_signal(number)
            case m.Finish():
                self._quit(signal.SIGTERM)

    def _take_report(self, report: object) -> None:
        if isinstance(report, Surveyed) and self._site:
            self._site.template.take(report)
        elif isinstance(report, Remark):
            self._send(m.Warn(Fault(report.kind, report.summary, report.fix)))
        elif self._attempt:
            self._attempt.take(report)

    async def _check(self, order: m.CheckLinks | m.Knock) -> None:
        if isinstance(order, m.CheckLinks):
            outcomes = await links.check_all(order.targets, order.seconds)
        else:
            outcomes = await asyncio.gather(*map(knock, order.addresses, order.ports))
        self._send(m.Outcomes(tuple(outcomes)))

    async def _prepare(self, workers: int) -> None:
        assert self._site
        try:
            self._ready = await self._site.template.prepare(workers)
            self._send(self._ready)
        except Faulted as error:
            self._send(m.Unfit(error.faults[0]))

    async def _inspect(self, thorough: bool) -> None:
        self._send(m.Snapshots(tuple(await self._attempt.inspect(thorough=thorough)) if self._attempt else ()))

    def _resize(self, terminal: m.Terminal) -> None:
        self._terminal = terminal
        if self._attempt:
            for rank in self._attempt.ranks.values():
                rank.resize(terminal)
            self._attempt.notify(signal.SIGWINCH)

    def _stop(self, number: int, seconds: float) -> None:
        """A worker gets one polite signal, however many reasons to stop arrive. SIGKILL always goes through."""

        async def stop(earlier: asyncio.Task[None] | None) -> None:
            if earlier and number != signal.SIGKILL:
                await earlier
            elif self._attempt:
                await self._attempt.stop(number, seconds)
            self._send(m.Stopped())

        self._forced = number == signal.SIGKILL
        self._stopping = self._spawn(stop(self._stopping))

    async def _close(self) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt:
            await attempt.close(politely=not self._forced)
        self._send(m.Closed())

    def _abandoned(self) -> None:
        self._relay.discard_from_now()
        self._quit(signal.SIGTERM)

    def _quit(self, number: int) -> None:
        if not self._leave.done():
            self._stop(number, self._job.shutdown_timeout)
            self._leave.set_result(None)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        """An error of our own ends the node, rather than leave the coordinator waiting for an answer."""
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._leave.done():
            self._leave.set_exception(error)
