"""What the operators that keep rows have in common."""

from typing import ClassVar

from asyncstreams._api.errors import Reject
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._core.timers import Due
from asyncstreams._formats import Unreadable
from asyncstreams._formats.rows import NO_CLOCK, Row
from asyncstreams._operators.context import OperatorContext
from asyncstreams._state.keyed import KeyState, StoreInfo


class StillLate(Reject):
    """A replayed record missed its window, and stays a dead letter."""


def state_of(job: Job) -> KeyState:
    if job.state is None:
        raise ValueError("The record has a null key, and state is kept by key. Filter such records out, or use key_by.")
    return job.state


def check_size(job: Job, store: StoreInfo, slot: bytes, value: bytes) -> None:
    if len(value) + len(slot) + len(job.key or b"") > store.limit:
        raise ValueError(
            f"The state in {store.name} takes {len(value):,} bytes, and its changelog takes at most {store.limit:,}. "
            f"Make it smaller, or raise max.message.bytes of {store.topic}."
        )


def write(job: Job, state: KeyState, store: StoreInfo, slot: bytes, row: Row | None) -> None:
    """Sets or deletes a row, as an effect of the job."""
    if row is not None:
        check_size(job, store, slot, row[0])
    old = state.put(store, slot, row)
    if old is not None or row is not None:
        if job.undo is None:
            job.undo = [(store, slot, old)]
        else:
            job.undo.append((store, slot, old))


def write_or_stop(job: Job, state: KeyState, store: StoreInfo, slot: bytes, data: bytes | None) -> None:
    """For a row that a replay would not write. If it is too large, the app stops whatever `on_error` says."""
    try:
        write(job, state, store, slot, None if data is None else (data, NO_CLOCK, 0))
    except ValueError as error:
        raise Unreadable(str(error)) from None


class Stateful(Operator):
    """An operator with one store, named after it. `update` writes rows as it goes and forks items only at its end."""

    late_warning: ClassVar[str] = (
        "Step %s left out a late record, %g s behind event time (%d so far). Raise grace to count it."
    )

    def __init__(self, context: OperatorContext, name: str | None = None) -> None:
        super().__init__(*context.identity)
        self.store = context.stores[name or context.node.name]
        self.prefix = self.store.prefix
        self.tag = context.tag
        self.lag = context.node.lag
        self.late = 0
        self._warnings = context.warnings

    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        raise NotImplementedError

    def apply(self, job: Job, item: Item) -> Operator | None:
        state = state_of(job)
        kept = len(job.undo) if job.undo else 0
        try:
            return self.update(job, item, state)
        except BaseException:
            job.roll_back(kept)
            raise

    def read(self, rows: dict[bytes, Row], time: int) -> object:
        """What `app.get` returns for a key with these committed rows."""
        raise NotImplementedError

    def closed_by(self, job: Job, item: Item, time: int) -> int:
        """`time`, moved on so far that what closed before the grace was raised stays closed."""
        if job.record is None and item.timestamp + self.lag >= time:  # A result that this step has waited for.
            return time
        changes = self.store.raised.get(job.task.number, [])
        return max([time, *[min(time, changed) + longer for changed, longer in changes]])

    def count_late(self, job: Job, item: Item) -> None:
        behind = (job.stamp - self.lag - item.timestamp) / 1000
        if job.replayed and not job.unskippable:  # A table's change could otherwise never be replayed.
            raise StillLate(f"The record is {behind:g} s behind event time, and its window in {self.name} has closed.")
        self.late += 1
        self._warnings.rarely(self, self.late_warning, self.name, behind, self.late)


class OnDue(Operator):
    """Hands a row that has fallen due back to the operator that wrote it."""

    def __init__(self, context: OperatorContext, owner: "Expiring") -> None:
        super().__init__(*context.identity)
        self._owner = owner

    def apply(self, job: Job, item: Item) -> Operator | None:
        state = state_of(job)
        kept = len(job.undo or ())
        try:
            due: Due = item.value
            following = self._owner.expire(job, item, state, due.slot, due.row)
        except BaseException:
            job.roll_back(kept)
            raise
        # The window has closed even if its result is skipped further on, so nothing is left to undo.
        job.undo = [(store, slot, state.get(slot)) for store, slot, _ in job.undo or ()]
        return following


class Expiring(Stateful):
    def __init__(self, context: OperatorContext, name: str | None = None) -> None:
        super().__init__(context, name)
        self.store.on_due = OnDue(context, self)

    def expire(self, job: Job, item: Item, state: KeyState, slot: bytes, row: Row) -> Operator | None:
        raise NotImplementedError
