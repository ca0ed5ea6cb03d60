"""Gives steps the concurrency, rate and timeout that `set` has asked for, and takes them back."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from asyncstreams._calls.call import Call
from asyncstreams._calls.gates import Gate
from asyncstreams._calls.policies import Limit, Policy
from asyncstreams._formats.controls import Override, Rate
from asyncstreams._operators.batches import MapBatch
from asyncstreams._plan import Stage
from asyncstreams._task.context import Capacity
from asyncstreams._task.program import Program


class _Options(NamedTuple):
    """None stands for the value in the code."""

    concurrency: int | None = None
    rate: Rate | None = None
    timeout: float | None = None


class Overrides:
    def __init__(self, capacity: Capacity, programs: Mapping[Stage, Program]) -> None:
        self._limits = capacity.limits
        self._runners = capacity.runners
        self._programs = programs
        self._options: dict[str, _Options] = {}
        self.rates: dict[str, Limit] = {}

    def set(self, overrides: Iterable[Override]) -> None:
        """An override of a step that this topology lacks has no effect."""
        wanted: dict[str, _Options] = {}
        for each in overrides:
            options = wanted.get(each.step, _Options())
            wanted[each.step] = options._replace(**{each.option: getattr(each, each.option)})
        for step in self._options | wanted:
            for stage, program in self._programs.items():
                if calls := [call for call in program.calls if call.name == step]:
                    self._change(stage, calls, self._options.get(step, _Options()), wanted.get(step, _Options()))
        self._options = wanted

    def _change(self, stage: Stage, calls: list[Call], old: _Options, new: _Options) -> None:
        """`calls` are the functions of one step."""
        if new.concurrency != old.concurrency:
            self._gate(stage, calls).set_permits(new.concurrency)
        if new.rate != old.rate:
            self._set_rate(stage, calls, new.rate)
        if new.timeout != old.timeout:
            for call in calls:
                self._set_timeout(call, new.timeout or call.policy.timeout or 0.0)

    def _gate(self, stage: Stage, calls: list[Call]) -> Gate:
        """A step that had no gate keeps this one for good, since its running calls will leave through it."""
        if (gate := calls[0].gate) is None:
            gate = self._limits.gate(Policy(), None, 0, stage.name, self._runners.scheduler.resume)
            gate.running = sum(call.running for call in calls)
            for call in calls:
                call.gate = gate
                call.needs_slot |= not isinstance(call, MapBatch)  # Only its batches take a slot.
        return gate

    def _set_rate(self, stage: Stage, calls: list[Call], rate: Rate | None) -> None:
        step = calls[0].name
        usual = calls[0].policy.rate
        if replaced := self.rates.pop(step, None):
            self._limits.forget(replaced)
        if rate:
            self.rates[step] = Limit(rate.amount, rate.per, rate.scope)
        limit = self.rates.get(step, usual)
        limiter = self._limits.limiter(limit, stage.name) if limit else None
        if not (limiter and usual and usual._key):
            self._gate(stage, calls).set_limiter(limiter)
            return
        for lines in dict.fromkeys(call.lines for call in calls):
            if lines is not None:
                lines.set_limiter(limiter)

    def _set_timeout(self, call: Call, timeout: float) -> None:
        """It holds for the calls that are running too, since those may be what hangs."""
        before, call.timeout = call.timeout, timeout
        for caller in self._runners.callers.values():
            attempt = caller.attempt
            if attempt and attempt.step is call and attempt.own_job and not attempt.interrupted:
                attempt.change_timeout(before or math.inf, timeout or math.inf)
