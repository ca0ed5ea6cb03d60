"""The steps on values."""

import inspect
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from asyncstreams._codecs import Codec, by_own_type, detached
from asyncstreams._codecs.keys import key_codec
from asyncstreams._operators import pools
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.live import LiveRecord
from asyncstreams._plan import UNKNOWN
from asyncstreams._scheduling.adaptive import AdaptiveLimit
from asyncstreams._scheduling.calls import Call
from asyncstreams._scheduling.gates import Gate
from asyncstreams._scheduling.job import Item, Job, Operator


def is_async(function: Any) -> bool:
    """Whether it is declared so. A plain function may still return an awaitable."""
    candidates = (function, getattr(type(function), "__call__", None))  # noqa: B004
    return any(inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each) for each in candidates)


class Step(Call):
    """A call with the step options applied. A `twin` is another function of the same step, and shares its limits."""

    def __init__(self, site: OperatorContext, function: Callable[..., Any], twin: "Step | None" = None) -> None:
        super().__init__(*site.identity)
        host, policy = site.host, site.node.policy
        self.policy, self.timeout, self.tag = policy, policy.timeout, site.tag
        self.random, self.now, self.later = host.environment.random, host.loop.time, host.slots.later
        permits = policy.concurrency
        if policy.run_in and not is_async(function):
            permits = permits or pools.default_size(policy.run_in)
            if policy.run_in == "thread":
                function = pools.in_thread(host, self.name, function)
            else:
                function = pools.in_process(host, function)
        self.function = function
        self.gate = twin.gate if twin else None
        if not twin and (permits or policy.gated):
            most = pools.default_size("process") if policy.run_in == "process" else host.settings.concurrency
            self.gate = Gate(
                AdaptiveLimit(most) if permits == "auto" else permits,
                host.stage_limiter(policy.rate, site.stage) if policy.rate else None,
                host.circuits(policy.breaker) if policy.breaker else None,
                host.loop,
                host.slots.resume,
            )
            host.gates.append(self.gate)
        self.declared_async = self.awaits = is_async(function)
        self.waits = self.declared_async or self.gate is not None


class Map(Step):
    def __init__(self, site: OperatorContext, function: Callable[[Any], Any]) -> None:
        super().__init__(site, function)
        self.maps = True

    def apply(self, job: Job, item: Item) -> Operator | None:  # `Call.apply` in one frame, for the commonest step.
        result = self.function(item.value)
        if type(result) is not self.plain_type and self.must_await(result):
            return self.suspend(job, result)
        item.value = result
        return self.next

    def deliver(self, job: Job, item: Item, result: Any) -> Operator | None:
        item.value = result
        return self.next


class Filter(Step):
    def deliver(self, job: Job, item: Item, result: Any) -> Operator | None:
        return self.next if result else None


class ForEach(Step):
    def deliver(self, job: Job, item: Item, result: Any) -> Operator | None:
        return self.next


class FlatMap(Step):
    """The results are gathered inside the call, so that its timeout and retries cover a generator's whole run."""

    def __init__(self, site: OperatorContext, function: Callable[[Any], Any]) -> None:
        super().__init__(site, partial(_gather_async if is_async(function) else _gather, function))

    def deliver(self, job: Job, item: Item, result: list[Any]) -> Operator | None:
        for number, value in enumerate(result):
            job.fork(self.next, item.child(value, b"%s%d" % (self.tag, number)))
        return None


def _gather(function: Callable[[Any], Any], value: Any) -> Any:
    results = function(value)
    if isinstance(results, AsyncIterable) or inspect.isawaitable(results):
        return _gather_async(lambda _: results, None)
    return _listed(results)


async def _gather_async(function: Callable[[Any], Any], value: Any) -> list[Any]:
    results = function(value)
    if inspect.isawaitable(results):
        results = await results
    return [detached(each) async for each in results] if isinstance(results, AsyncIterable) else _listed(results)


def _listed(results: Any) -> list[Any]:
    if isinstance(results, str | bytes | Mapping) or not isinstance(results, Iterable):
        raise TypeError(f"A flat_map function must yield values or return a list, not {type(results).__name__}.")
    return [detached(each) for each in results]


class Branch(Step):
    def __init__(self, site: OperatorContext, predicates: Sequence[Callable[[Any], Any]]) -> None:
        super().__init__(site, partial(_first_match, predicates, 0))
        self._ports: list[Operator | None] = []

    def connect(self, ports: list[Operator | None]) -> None:
        self._ports = ports

    def deliver(self, job: Job, item: Item, result: int) -> Operator | None:
        return self._ports[result]


def _first_match(predicates: Sequence[Callable[[Any], Any]], start: int, value: Any) -> Any:
    for number in range(start, len(predicates)):
        verdict = predicates[number](value)
        if verdict is not False and inspect.isawaitable(verdict):
            return _await_match(predicates, number, verdict, value)
        if verdict:
            return number
    return len(predicates)


async def _await_match(predicates: Sequence[Callable[[Any], Any]], number: int, verdict: Any, value: Any) -> Any:
    found = number if await verdict else _first_match(predicates, number + 1, value)
    return found if isinstance(found, int) else await found


class KeyBy(Step):
    def __init__(self, site: OperatorContext, function: Callable[[Any], Any], key: Any) -> None:
        super().__init__(site, function)
        topic = next((child.topic for child in site.node.children if child.topic), site.node.name)
        canonical = any(site.host.has_canonical_keys(child.topic) for child in site.node.children if child.topic)
        self._codec = None if key is UNKNOWN else key_codec(key, topic, self.name, canonical=canonical)
        self._own = by_own_type(topic)

    def deliver(self, job: Job, item: Item, result: Any) -> Operator | None:
        codec = self._codec
        if codec is None:  # Only sinks follow. One that names a key type gets the key back as it was.
            item.key = self._own.dump(result)
            item.key_codec = Codec("Any", lambda _: result, self._own.encode)
        else:
            item.key, item.key_codec = codec.dump(result), codec
        return self.next


class Records(Operator):
    def __init__(self, site: OperatorContext) -> None:
        super().__init__(*site.identity)

    def apply(self, job: Job, item: Item) -> Operator | None:
        item.value = LiveRecord(job, item.child(item.value, b""))
        return self.next
