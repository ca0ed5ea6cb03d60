"""A merge at which branches of one record can meet again, with the same id.

Each branch comes in through an arm. Of the items that share an id, that of the first arm keeps it, and the others
get their arm's tag. An item that comes alone keeps its id, whichever arm it took.
"""

from heapq import heappop
from typing import Any, NamedTuple

from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._operators.context import OperatorContext


class _Arrival(NamedTuple):
    arm: int
    tag: bytes
    value: Any


class Arm(Operator):
    """With `always`, its items have twins that a repartition has put in other jobs, where the merge cannot see them."""

    def __init__(self, context: OperatorContext, number: int, tag: bytes, always: bool) -> None:
        super().__init__(*context.identity)
        self._number = number
        self._tag = tag
        self._always = always

    def apply(self, job: Job, item: Item) -> Operator | None:
        if self._always:
            item.path += self._tag
        item.value = _Arrival(self._number, self._tag, item.value)
        return self.next


class Merge(Operator):
    def __init__(self, context: OperatorContext) -> None:
        super().__init__(*context.identity)

    def apply(self, job: Job, item: Item) -> Operator | None:
        items = [item]
        while job.todo and job.todo[0][2] is self:
            items.append(heappop(job.todo)[3])
        if len(items) == 1:
            item.value = item.value.value
            return self.next
        taken: set[bytes] = set()
        for each in sorted(items, key=lambda each: each.value.arm):
            if each.path in taken:
                each.path += each.value.tag
            taken.add(each.path)
        for each in items:
            each.value = each.value.value
            job.fork(self.next, each)
        self.done += len(items) - 1
        return None
