"""The outside world that handlers call: slow, flaky, and keeping a record."""

import asyncio
from collections import Counter, defaultdict
from contextvars import ContextVar

from asyncstreams import RetryAfter
from tests.support.checkers import Broken, Call
from tests.support.receipts import Receipt

PROCESS = ContextVar("process")  # The machine's process that a handler runs in.


class Flaky(Exception):
    pass


class Service:
    def __init__(self, random, latency, flakiness):
        self.calls = []
        self.faults = []
        self.gathered = defaultdict(list)  # By step.
        self.receipts = []
        self.answered = Counter()  # The calls that have succeeded, by process.
        self.attempts = None  # Those at the step that keeps a schedule, if there is one.
        self._random = random
        self._latency = latency
        self._flakiness = flakiness
        self._failures = Counter()
        self._ids = {}
        self._owners = {}

    async def call(self, step, id, timeout):
        """Calls with an `id` are noted."""
        random, now, process = self._random, asyncio.get_running_loop().time, PROCESS.get()
        started, delay = now(), self._latency * random.random() * random.choice((0, 1, 1, 1, 1, 1, 1, 3, 30))
        if timeout:
            delay = 10 * timeout if self._may_fail(step, id) else min(delay, timeout / 2)
        process.tempt()
        try:
            if delay:
                await asyncio.sleep(delay)
        except asyncio.CancelledError:
            if random.random() < 0.3:  # A handler that takes its time to clean up.
                await asyncio.sleep(random.random())
            raise
        finally:
            if id is not None:
                self.calls.append(Call(id, started, now(), process.name, step))
        self.stumble(step, id)
        self.answered[process] += 1

    async def pay(self, step, id, timeout) -> int:
        await self.call(step, id, timeout)
        return len(self.calls)

    def hand_over(self, step, id, result):
        """The result of `pay` has come out of its checkpoint."""
        self.receipts.append(Receipt(id, step, result, asyncio.get_running_loop().time()))

    def stumble(self, step, id):
        if self._may_fail(step, id):
            raise Flaky if self._random.random() < 0.7 else RetryAfter(self._random.choice((0.05, 1.5)))

    def identify(self, step, id, idempotency_key):
        """An event must always come with the same key, and with one of its own."""
        if self._ids.setdefault((step, id), idempotency_key) != idempotency_key:
            self.faults.append(Broken(f"the id of {id} at {step} has changed"))
        if self._owners.setdefault((step, idempotency_key), id) != id:
            self.faults.append(Broken(f"{id} shares its id at {step} with another record"))

    def _may_fail(self, step, id):
        """No event fails more than three times at one step, so five attempts are always enough."""
        if self._random.random() >= self._flakiness or self._failures[step, id] >= 3:
            return False
        self._failures[step, id] += id is not None
        return True
