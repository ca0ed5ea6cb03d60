"""The step option `checkpoint=True`, as three plain operators around the step.

    Recall --+--> the step --> _Save
             +----------------------> _Release --> what follows

`Recall` sends each item on to `_Release`, and to the step as well unless its result is stored. So a stored result
takes no token and waits for no breaker, and the wait for the commit holds no slot and no permit. Their indexes make
`_Save` follow each call at once, and `_Release` come after all of a job's calls, with the items in their order.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from asyncstreams._api.record import Record
from asyncstreams._calls.call import Call
from asyncstreams._calls.checkpoint_rows import TaskCheckpoints
from asyncstreams._calls.policies import Policy
from asyncstreams._calls.results import ResultCodec
from asyncstreams._codecs import Pending
from asyncstreams._codecs.fingerprints import fingerprint
from asyncstreams._core.job import SUSPENDED, Item, Job, Operator
from asyncstreams._formats.checkpoints import GIVEN, encode_result
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.steps import Map


class _Asked(Item):
    """The copy of an item that the step is given. The step puts its result in `value`."""

    def __init__(self, item: Item, slot: bytes) -> None:
        super().__init__(item.value, item.key, item.key_codec, item.timestamp, item.headers, item.path)
        self.original = item
        self.slot = slot
        self.given: tuple[bytes, bytes] | None = None  # The slot and row of its value's fingerprint, if that is kept.
        self.has_waited = False  # For the commit of its result. Its record's other parts may have stored more since.


class _Around(Operator):
    """Its failures count as the step's, and are not retried: the call itself has not failed."""

    def __init__(self, step: Call, index: int, codec: ResultCodec) -> None:
        super().__init__(step.name, index, step.on_error)
        self.step = step
        self.codec = codec
        self.label = f"The checkpoint of step {step.name}"

    def recover(self, job: Job, error: BaseException) -> Operator | None:
        if isinstance(error, Pending):
            return super().recover(job, error)
        self.step.failed += 1
        self.step.last_error = error
        return job.task.give_up(job, self.step, error, 1)


class Recall(_Around):
    """`step` must put its result in the item's value. `deliverer`, if any, then takes it as that of its own call."""

    def __init__(self, step: Call, codec: ResultCodec, deliverer: Call | None = None, passes_on: bool = False) -> None:
        super().__init__(step, step.index, codec)
        self.expands = step.expands
        self.compares_values = False  # Whether a replay gets a stored result only for the value that it came of.
        self._release = _Release(step, codec, deliverer, passes_on)
        step.connect([_Save(step, step.index - 1, codec)])

    def connect(self, ports: list[Operator | None]) -> None:
        self._release.connect(ports)

    def apply(self, job: Job, item: Item) -> Operator | None:
        owner = self.step.stands_for(job)[0]
        rows: TaskCheckpoints = owner.task.checkpoints
        record = rows.of(owner)
        slot = rows.slot(owner, item.path, self.name, "", 0)
        given = rows.slot(owner, item.path, self.name, GIVEN, 0) if self.compares_values else None
        if record.must_read(slot) or (given is not None and owner.letter is not None and record.must_read(given)):
            rows.after_read(record, job)
            return SUSPENDED
        asked = _Asked(item, slot)
        value = record.results.get(slot)
        if given is not None:
            mark = _fingerprint_row(item.value)
            asked.given = (given, mark)
            if owner.letter is not None and (record.results.get(given) or mark) != mark:
                value = None
        if value is None:
            job.fork(self.step, asked)
        else:
            asked.value = self.codec.decode(value, self.label)
            record.results[slot] = None
            self.step.done += 1
            self.step.checkpoints_reused += 1
        job.fork(self._release, asked)
        return None


def _fingerprint_row(value: Any) -> bytes:
    """Values that cannot be compared count as equal, so that their calls are not repeated."""
    try:
        return encode_result(fingerprint(value.value if isinstance(value, Record) else value))
    except (TypeError, ValueError, RecursionError):
        return encode_result(None)


class _Save(_Around):
    def apply(self, job: Job, item: Item) -> Operator | None:
        if not isinstance(item, _Asked):
            raise RuntimeError("the step has not passed on the item that it was given")
        owner = self.step.stands_for(job)[0]
        rows: TaskCheckpoints = owner.task.checkpoints
        value = self.codec.encode(item.value, self.label)
        result = self.codec.decode(value, self.label)
        rows.put(rows.of(owner), item.slot, value, self.label)
        if item.given is not None:
            rows.put(rows.of(owner), item.given[0], item.given[1], self.label)
        item.value = result
        self.step.checkpoints_stored += 1
        return None


class _Release(_Around):
    def __init__(self, step: Call, codec: ResultCodec, deliverer: Call | None, passes_on: bool) -> None:
        super().__init__(step, step.index + 1, codec)
        self._deliverer = deliverer
        self._passes_on = passes_on

    def connect(self, ports: list[Operator | None]) -> None:
        self.next = ports[0]
        if self._deliverer is not None:
            self._deliverer.connect(ports)

    def apply(self, job: Job, item: Item) -> Operator | None:
        if not isinstance(item, _Asked):
            raise RuntimeError("only Recall sends items here")
        owner = self.step.stands_for(job)[0]
        rows: TaskCheckpoints = owner.task.checkpoints
        record = rows.of(owner)
        job.underway = not (item.has_waited or rows.is_durable(record))
        if job.underway:
            item.has_waited = True
            rows.after_commit(record, job)
            return SUSPENDED
        following = self.next
        if self._deliverer is not None:
            following = self._deliverer.deliver(job, item.original, item.value)
        elif not self._passes_on:
            item.original.value = item.value
        job.item = item.original
        return following


def split_step(context: OperatorContext, build: Callable[[OperatorContext], Any], codec: ResultCodec) -> Recall:
    """For a step that does more with its result than pass it on. A `Map` makes its calls, and it only delivers."""
    deliverer: Call = build(replace(context, node=replace(context.node, policy=Policy()), calls=[]))
    step = Map(context, deliverer.function)
    step.expands = deliverer.expands
    return Recall(step, codec, deliverer)
