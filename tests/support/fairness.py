"""The promises of tenants, as checkers. `tenant_of` gives the tenant of an input's id."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from tests.support.checkers import Checker, _require


@dataclass
class TenantCap(Checker):
    """No process has more than `most` calls of one tenant running, over all steps."""

    tenant_of: Callable[[Hashable], str]
    most: int

    def faults(self, history):
        _require(calls=history.calls)
        lasting = [call for call in history.calls if call.ended != call.started]
        events = [(call.started, 1, call) for call in lasting]
        events += [(call.ended, -1, call) for call in lasting if call.ended is not None]
        running = Counter()
        for _, change, call in sorted(events, key=lambda event: event[:2]):
            place = (call.process, self.tenant_of(call.id))
            running[place] += change
            if change > 0 and running[place] > self.most:
                yield f"{call} makes {running[place]} calls of tenant {place[1]}"


@dataclass
class FairTurns(Checker):
    """While a tenant has a record that could run, no other starts more than `slack` calls between two of its own.

    It judges one step of one worker. A record could run once it has arrived and its key's last one has ended. Calls
    that start at the very moment when that happens may have been decided before it.
    """

    tenant_of: Callable[[Hashable], str]
    slack: int

    def faults(self, history):
        _require(inputs=history.inputs, calls=history.calls)
        starts = defaultdict(list)
        for call in sorted(history.calls, key=lambda call: call.started):
            starts[self.tenant_of(call.id)].append(call.started)
        for tenant, ready in self._ready(history).items():
            own = starts[tenant]
            for since, before, turn in zip(sorted(ready), [-math.inf, *own], [*own, math.inf], strict=False):
                for other, times in starts.items():
                    passed = bisect_left(times, turn) - bisect_right(times, max(since, before))
                    if other != tenant and passed > self.slack:
                        yield f"{other} started {passed} calls while {tenant} waited, from {max(since, before)} on"

    def _ready(self, history):
        ended = {call.id: call.ended for call in history.calls}
        free_at, ready = {}, defaultdict(list)
        for record in history.inputs:
            ready[self.tenant_of(record.id)].append(max(record.at, free_at.get(record.key, record.at)))
            free_at[record.key] = ended.get(record.id) or math.inf
        return ready
