"""What all the calls of a worker share: its resources, its part of each limit, its breakers and its gates."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, Literal

from asyncstreams._calls.adaptive import AdaptiveLimit
from asyncstreams._calls.breakers import Circuits
from asyncstreams._calls.gates import Gate
from asyncstreams._calls.limits import Limiter
from asyncstreams._calls.policies import Breaker, Limit, Policy
from asyncstreams._calls.step_lines import StepLines
from asyncstreams._calls.tenants import Tenants
from asyncstreams._core.job import Job


class SharedLimits:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.resources: dict[Any, Any] = {}
        self.purges: list[Callable[[], None]] = []  # Of each place where jobs wait.
        self._limiters: dict[Limit, tuple[Limiter, set[str]]] = {}  # With the stages that use each.
        self._breakers: dict[Breaker, Circuits] = {}
        self._tasks: Mapping[str, tuple[int, int]] = {}

    def gate(
        self,
        policy: Policy,
        permits: int | Literal["auto"] | None,
        most: int,
        stage: str,
        resume: Callable[[Job], None],
    ) -> Gate:
        """A step's gate. `most` caps the permits that "auto" may choose."""
        circuits = None
        if breaker := policy.breaker:
            fresh = Circuits(breaker._failures, breaker._reset_after, self.loop, resume)
            circuits = self._breakers.setdefault(breaker, fresh)
        limiter = self.limiter(policy.rate, stage) if policy.rate and not policy.rate._key else None
        gate = Gate(AdaptiveLimit(most) if permits == "auto" else permits, limiter, circuits, self.loop, resume)
        self.purges.append(gate.purge)
        return gate

    def lines(self, policy: Policy, stage: str, tenants: Tenants, resume: Callable[[Job], None]) -> StepLines:
        """What comes before the gate of a step that has a keyed rate, or whose tenants have a limit on their calls."""
        key = policy.rate._key if policy.rate else None
        lines = StepLines(tenants, self.limiter(policy.rate, stage) if policy.rate and key else None, key, resume)
        self.purges.append(lines.purge)
        return lines

    def limiter(self, limit: Limit, stage: str | None) -> Limiter:
        if limit not in self._limiters:
            self._limiters[limit] = (limit._claim(self.loop), set())
        limiter, stages = self._limiters[limit]
        if stage is not None and stage not in stages:
            stages.add(stage)
            self.divide(self._tasks)
        return limiter

    def forget(self, limit: Limit) -> None:
        """For a limit that nothing uses any more."""
        self._limiters.pop(limit)[0].close()

    def divide(self, tasks: Mapping[str, tuple[int, int]]) -> None:
        """Takes this worker's and the app's count of each stage's tasks. That is its share of an app-wide limit."""
        self._tasks = tasks
        for limit, (limiter, stages) in self._limiters.items():
            counts = [tasks.get(stage, (0, 0)) for stage in stages]
            if limit._scope == "app" and (mine := sum(own for own, _ in counts)):
                limiter.set_share(mine / sum(every for _, every in counts))

    def purge(self) -> None:
        """Forgets the jobs that will never come back."""
        for purge in self.purges:
            purge()

    def close(self) -> None:
        for circuits in self._breakers.values():
            circuits.close()
        for limiter, _ in self._limiters.values():
            limiter.close()
