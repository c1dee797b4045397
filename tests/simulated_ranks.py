"""Ranks that meet in one collective a step, sampled as a worker samples itself."""

import random

from forgelaunch.node.pace import Window
from forgelaunch.protocol.pace import Sample, Site, Steps, Timings

HOSTS = {rank: f"node{rank // 2 + 1:02d}" for rank in range(16)}
TRAIN, AUGMENT, SYNC = (
    Site("/job/train.py", 10, "train"),
    Site("/job/train.py", 41, "augment_batch"),
    Site("/job/train.py", 12, "train", may_wait_for_gpu=True),
)


class Job:
    def __init__(self, size=4, seed=0, roles=None, **timings):
        self.windows = [Window(rank) for rank in range(size)]
        self.random, self.now, self.steps = random.Random(seed), 0.0, 0
        self._next_sample = [0.0] * size
        self._roles, self._timings = roles or ["0:2"] * size, timings

    def run(self, seconds, extra=lambda rank, step: 0, *, state="compute", step_s=0.2, transfer_s=0.004, starved=None):
        until = self.now + seconds
        while self.now < until:
            ranks = range(len(self.windows))
            work = [step_s * self.random.uniform(0.95, 1.05) for _ in ranks]
            extras = [extra(rank, self.steps) for rank in ranks]
            length = max(map(sum, zip(work, extras, strict=True))) + transfer_s
            self.steps += 1
            for rank in ranks:
                spans = [(work[rank], "compute", TRAIN), (work[rank] + extras[rank], state, AUGMENT)]
                samples = self._samples(rank, [*spans, (length, "waiting", SYNC)])
                new = {"new_steps": (Steps(self.now + length, length),), "samples": tuple(samples)}
                more = {"role": self._roles[rank], "starved": starved[rank] if starved else 0, **self._timings}
                self.windows[rank].take(Timings(steps=self.steps, **new, **more))
            self.now += length
        return self

    @property
    def paces(self):
        return [window.pace(self.now) for window in self.windows]

    @property
    def profiles(self):
        return {rank: window.profile() for rank, window in enumerate(self.windows)}

    def _samples(self, rank, spans):
        while (offset := self._next_sample[rank] - self.now) < spans[-1][0]:
            pause = self.random.uniform(0.03, 0.05)
            yield Sample(self._next_sample[rank], pause, *next(what for end, *what in spans if offset < end))
            self._next_sample[rank] += pause
