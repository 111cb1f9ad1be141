"""Names frames in the background, so that no debug file can delay the attach or a refresh."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterable

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import names as causes
from tracer.errors import MalformedFile
from tracer.model import Frame
from tracer.pace import Pace
from tracer.symbols.resolver import Place, Resolver, to_frames
from tracer.symbols.sandbox import Sandbox
from tracer.target.elf import Elf
from tracer.target.modules import Module

# New stacks trickle in for as long as a run lasts, and a batch costs much the same at any size. So the rest
# between two grows with the age of the run, up to a wait that someone at the view will still put up with.
_REST_SHARE_OF_AGE, _LONGEST_IDLE_REST_SECONDS = 0.2, 20.0
_CLOSING_SECONDS = 1  # its worker has been killed, so a thread that takes longer is stuck

_Batch = dict[Module, set[int]]


class _Stage:
    """A thread that works through batches. `changed` guards all but the work itself."""

    def __init__(
        self,
        changed: threading.Condition,
        work: Callable[[_Batch, Sandbox], None],
        complain: Callable[[BlindSpot], None],
    ) -> None:
        self.sandbox = Sandbox()
        self.hurried = False
        self._changed = changed
        self._work = work
        self._complain = complain
        self._waiting: _Batch = {}
        self._busy = False
        self._pace = Pace(
            shortest=lambda age: min(age * _REST_SHARE_OF_AGE, _LONGEST_IDLE_REST_SECONDS),
            # A large debug file at the start must not hold up the next names for long.
            longest=lambda age: age,
        )
        self.thread = threading.Thread(target=self._run, name="symbols", daemon=True)
        self.thread.start()

    @property
    def idle(self) -> bool:
        return not self._busy and not self._waiting

    def add(self, module: Module, offsets: set[int]) -> None:
        with self._changed:
            self._waiting.setdefault(module, set()).update(offsets)
            self._changed.notify_all()

    def _next_batch(self) -> _Batch:
        with self._changed:
            self._busy = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting or self.sandbox.closed)
            self._changed.wait_for(lambda: self.hurried or self.sandbox.closed, self._pace.seconds_until_due)
            batch, self._waiting, self._busy = self._waiting, {}, True
        return {} if self.sandbox.closed else batch

    def _run(self) -> None:
        while batch := self._next_batch():
            before = time.thread_time() + self.sandbox.cpu_seconds
            try:
                self._work(batch, self.sandbox)
            except Exception as error:  # such as no memory or descriptor left; later batches may succeed
                self._complain(causes.NAMING_FAILED(reason=repr(error)))
            batch.clear()  # or it would keep the modules' files open until the next
            self._pace.spend(time.thread_time() + self.sandbox.cpu_seconds - before)


class Symbolizer:
    """An address is answered from its module's symbol tables first, and again if debug files say more."""

    def __init__(self, root: str) -> None:
        self._resolver = Resolver(root, ())
        self._changed = threading.Condition()
        self._resolved: dict[tuple[Module, int], tuple[Frame, ...]] = {}
        self._demangled: dict[str, str] = {}
        self._names = _Stage(self._changed, self._name, self._resolver.complain)
        self._details = _Stage(self._changed, self._detail, self._resolver.complain)
        self._stages = (self._names, self._details)

    @property
    def blind_spots(self) -> tuple[BlindSpot, ...]:
        return self._resolver.blind_spots

    def request(self, module: Module, offsets: Iterable[int]) -> None:
        """Offsets are ELF addresses inside the call instruction."""
        if wanted := set(offsets):
            self._names.add(module, wanted)

    def collect(self, wait: float = 0) -> dict[tuple[Module, int], tuple[Frame, ...]]:
        """What is new since the last call, inlined frames first. Waits up to `wait` for all requests."""
        with self._changed:
            if wait > 0:
                self._hurry(True)
                self._changed.wait_for(lambda: self.idle, wait)
                self._hurry(False)
            resolved, self._resolved = self._resolved, {}
        return resolved

    @property
    def idle(self) -> bool:
        """Whether every request has had its last answer."""
        with self._changed:
            return all(stage.idle for stage in self._stages)

    def close(self) -> None:
        if self._names.sandbox.closed:
            return
        for stage in self._stages:
            stage.sandbox.close()
        self._hurry(True)
        for stage in self._stages:
            stage.thread.join(_CLOSING_SECONDS)
        if not any(stage.thread.is_alive() for stage in self._stages):  # one may hang on a dead file server
            self._resolver.close()

    def _hurry(self, hurried: bool) -> None:
        with self._changed:
            for stage in self._stages:
                stage.hurried = hurried
            self._changed.notify_all()

    def _read(self, module: Module, read: Callable[[Elf], dict[int, list[Place]]]) -> dict[int, list[Place]]:
        try:
            return read(module.elf)
        except (MalformedFile, OSError, ValueError, MemoryError) as error:
            self._resolver.complain(causes.SYMBOLS_UNREADABLE(path=module.path, reason=error))
            return {}

    def _publish(self, places: dict[tuple[Module, int], list[Place]], sandbox: Sandbox) -> None:
        bare = {key: Frame(None, key[0].path, key[1], build_id=key[0].build_id) for key in places}
        frames = to_frames({bare[key]: found for key, found in places.items()}, sandbox, self._demangled)
        with self._changed:
            self._resolved.update((key, frames[bare[key]]) for key in places)

    def _name(self, batch: _Batch, sandbox: Sandbox) -> None:
        places = {}
        for module, offsets in batch.items():
            found = self._read(module, functools.partial(self._resolver.names, offsets=offsets))
            places.update({(module, offset): found.get(offset, [Place(None)]) for offset in offsets})
        self._publish(places, sandbox)
        for module, offsets in batch.items():
            self._details.add(module, offsets)

    def _details_in(self, elf: Elf, offsets: set[int], sandbox: Sandbox) -> dict[int, list[Place]]:
        found = self._resolver.details(elf, offsets=offsets, sandbox=sandbox)
        elf.require_intact()  # a worker has read the file, and may have read its successor
        return found

    def _detail(self, batch: _Batch, sandbox: Sandbox) -> None:
        for module, offsets in batch.items():
            found = self._read(module, functools.partial(self._details_in, offsets=offsets, sandbox=sandbox))
            if not sandbox.closed:
                self._publish({(module, offset): places for offset, places in found.items()}, sandbox)
