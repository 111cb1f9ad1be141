"""A daemon shaped like a busy schedd, on a simulated clock.

It is harder to store than the real one: every site holds something and changes at every
snapshot, and the sites that do are slowly replaced by others.
"""

import numpy as np

from tests import sample_run
from tracer.model import Frame, Site, Stack

DAY = 86400
LEAK_RATE = 50.0  # of site 0, in bytes a second


class SimulatedRun:
    def __init__(self, sites):
        self._sites = sites
        self._chance = chance = np.random.default_rng(1)
        frames = [
            Frame(
                f"Subsystem{n % 97}::handle_request_{n}(classad::ClassAd const&, std::string const&, int)",
                "/usr/lib/libcondor_utils_23_9_6.so",
                0x100000 + 57 * n,
                build_id="5f0c" * 10,
                symbol=f"_ZN11Subsystem{n % 97}18handle_request_{n}ERKN7classad7ClassAdERKSsi",
            )
            for n in range(min(sites, 10_000))
        ]
        self._stacks = [
            Stack("heap", "operator new", tuple(frames[n] for n in picked), True)
            for picked in chance.integers(len(frames), size=(2 * sites, 19)).tolist()
        ]
        self._sizes = chance.integers(8, 600, 2 * sites)
        self._blocks = np.exp(chance.uniform(0, 9, 2 * sites))

    def snapshot(self, seconds):
        ids = 1 + np.arange(self._sites - 1) + int(self._sites * min(1, seconds / (30 * DAY)))
        blocks = 1 + (self._blocks[ids] * self._chance.uniform(0.5, 1.5, len(ids))).astype(int)
        noise = self._chance.normal(size=len(ids))
        leaked = int(LEAK_RATE * seconds)
        leak = Site(0, self._stacks[0], leaked, leaked // 50, verdict="growing", bytes_per_second=LEAK_RATE)
        others = [
            Site(
                n,
                self._stacks[n],
                size,
                count,
                size / count**0.5,
                False,
                made,
                made - count,
                9.5,
                "steady",
                rate,
                1.5,
            )
            for n, size, count, made, rate in zip(
                ids.tolist(),
                (blocks * self._sizes[ids]).tolist(),
                blocks.tolist(),
                (blocks + self._blocks[ids] * seconds / 10).astype(int).tolist(),
                noise.tolist(),
            )
        ]
        return sample_run.snapshot(
            seconds=seconds, sites=[leak, *others], findings=[sample_run.finding(leak)]
        )

    def record(self, writer, seconds, steps):
        for step in range(1, steps + 1):
            writer.add(self.snapshot(seconds * step / steps))
            writer.wait()
