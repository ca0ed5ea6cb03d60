"""`gather`. Records stand at `Gather`, which splits them and takes the results, and their parts at `PartCall`."""

from collections.abc import Callable, Iterable, Mapping
from types import CoroutineType
from typing import Any

from asyncstreams._codecs import detached
from asyncstreams._core.job import SUSPENDED, Item, Job, Operator
from asyncstreams._operators.context import OperatorContext
from asyncstreams._operators.gathering import Gathering, PartsLine
from asyncstreams._operators.steps import Map


class Gather(Operator):
    """`build` makes the operator at which a part begins. The step's options are its, so `split` is not retried."""

    def __init__(
        self, context: OperatorContext, split: Callable[[Any], Any], build: Callable[[OperatorContext], Operator]
    ) -> None:
        super().__init__(*context.identity)
        self.expands = True
        entry = build(context)
        entry.connect([None])
        self.part_call = context.calls[-1]
        self._split = split
        self._line = PartsLine(context, self, entry)

    @property
    def timeout(self) -> float:
        return self.part_call.timeout

    def apply(self, job: Job, item: Item) -> Operator | None:
        gathering = job.context
        if not isinstance(gathering, Gathering):
            parts = _listed(self._split(item.value))
            if not parts:
                item.value = (item.value, parts)
                return self.next
            gathering = job.context = Gathering(self._line, job, parts)
        if not gathering.is_complete:
            gathering.go_on()
            return SUSPENDED
        job.context = None
        job.batched = 0
        job.underway = False
        job.item = gathering.item
        job.item.value = (job.item.value, gathering.values)
        return self.next

    def carrier(self, job: Job) -> Job:
        gathering = job.context
        return gathering.slowest if isinstance(gathering, Gathering) else job

    def stand_ins(self, job: Job) -> list[Job]:
        gathering = job.context
        return list(gathering.live) if isinstance(gathering, Gathering) else []


class PartCall(Map):
    def __init__(self, context: OperatorContext, function: Callable[[Any], Any]) -> None:
        super().__init__(context, function)
        self.needs_slot = True

    def stands_for(self, job: Job) -> list[Job]:
        return [_gathering_of(job).record]

    def abandon(self, job: Job) -> None:
        gathering = _gathering_of(job)
        if gathering.closed:
            gathering.end(job)


def _gathering_of(part: Job) -> Gathering:
    owner = part.task
    if not isinstance(owner, Gathering):
        raise RuntimeError("only parts are called here")
    return owner


def _listed(parts: Any) -> list[Any]:
    """A set is refused since its order changes from one process to the next, and a part is known by its place."""
    if isinstance(parts, CoroutineType):
        parts.close()
    if isinstance(parts, str | bytes | bytearray | Mapping | set | frozenset) or not isinstance(parts, Iterable):
        raise TypeError(f"The split function of gather must return a list or yield parts, not {type(parts).__name__}.")
    return [detached(part) for part in parts]
