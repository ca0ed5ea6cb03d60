"""The steps on values."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from asyncstreams._calls import pools
from asyncstreams._calls.call import Call
from asyncstreams._calls.gates import Gate
from asyncstreams._codecs import Codec, by_own_type
from asyncstreams._codecs.keys import key_codec
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.functions import collect, collect_async, first_match, is_async
from asyncstreams._operators.live import LiveRecord
from asyncstreams._plan import UNKNOWN


class Step(Call):
    """A call with the step options applied. A `twin` is another function of the same step, and shares its limits."""

    def __init__(self, context: OperatorContext, function: Callable[..., Any], twin: "Step | None" = None) -> None:
        node = context.node
        if node.policy.run_in and not is_async(function):
            function = pools.in_pool(
                node.policy.run_in, node.name, function, context.environment.outside, context.pools
            )
        gate = _gate(context) if twin is None else twin.gate
        timers = context.runners.retry_timers
        now = context.limits.loop.time
        super().__init__(context.identity, function, node.policy, gate, timers, now, context.environment.random)
        self.tag = context.tag
        self.awaits = is_async(function)
        self.needs_slot = self.awaits or node.policy.gated or bool(node.policy.run_in)
        context.calls.append(self)
        if context.stage.caps_tenants or (node.policy.rate and node.policy.rate._key):
            runners = context.runners
            self.lines = context.limits.lines(
                node.policy, context.stage.name, runners.tenants, runners.scheduler.resume
            )


def _gate(context: OperatorContext) -> Gate | None:
    policy = context.node.policy
    permits = policy.concurrency or (pools.default_size(policy.run_in) if policy.run_in else None)
    if not (permits or context.stage.caps_tenants or policy.gated):
        return None
    most = pools.default_size("process") if policy.run_in == "process" else context.settings.concurrency
    return context.limits.gate(policy, permits, most, context.stage.name, context.runners.scheduler.resume)


class Map(Step):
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
    """The results are collected inside the call, so that its timeout and retries cover a generator's whole run."""

    def __init__(self, context: OperatorContext, function: Callable[[Any], Any]) -> None:
        super().__init__(context, partial(collect_async if is_async(function) else collect, function))
        self.expands = True
        self._spread = _Spread(context)

    def connect(self, ports: list[Operator | None]) -> None:
        self._spread.connect(ports)

    def deliver(self, job: Job, item: Item, result: Any) -> Operator | None:
        item.value = result
        job.underway = True
        return self._spread


class _Spread(Operator):
    """Makes an item of each result of a `flat_map`. Calls may return together, so it too waits for room."""

    def __init__(self, context: OperatorContext) -> None:
        super().__init__(*context.identity)
        self.expands = True
        self._tag = context.tag

    def apply(self, job: Job, item: Item) -> Operator | None:
        job.underway = False
        for number, value in enumerate(item.value):
            job.fork(self.next, item.child(value, b"%s%d" % (self._tag, number)))
        return None


class Branch(Step):
    def __init__(self, context: OperatorContext, predicates: Sequence[Callable[[Any], Any]]) -> None:
        super().__init__(context, partial(first_match, predicates, 0))
        self._ports: list[Operator | None] = []

    def connect(self, ports: list[Operator | None]) -> None:
        self._ports = ports

    def deliver(self, job: Job, item: Item, result: Any) -> Operator | None:
        port: int = result
        return self._ports[port]


class KeyBy(Step):
    def __init__(self, context: OperatorContext, function: Callable[[Any], Any], key: Any) -> None:
        super().__init__(context, function)
        topic = next((child.topic for child in context.node.children if child.topic), context.node.name)
        canonical = any(child.topic in context.canonical_topics for child in context.node.children)
        self._codec = None if key is UNKNOWN else key_codec(key, topic, self.name, canonical=canonical)
        self._own = by_own_type(topic)

    def deliver(self, job: Job, item: Item, result: Any) -> Operator | None:
        codec = self._codec
        if codec is None:  # Only sinks follow. One that names a key type gets the key back as it was.
            item.key = self._own.dump(result)
            item.key_codec = Codec("Any", lambda _: result, self._own.encode)
        else:
            item.key = codec.dump(result)
            item.key_codec = codec
        return self.next


class Records(Operator):
    def __init__(self, context: OperatorContext) -> None:
        super().__init__(*context.identity)

    def apply(self, job: Job, item: Item) -> Operator | None:
        item.value = LiveRecord(job, item.child(item.value, b""))
        return self.next
