"""The middle of a join by foreign key: each right-hand row, and the left rows that refer to it.

Those dependants are cold rows, so a key's state is small however many it has. An update of the right-hand row
answers them a page at a time, which is a *sweep*. Most need one page, and are then a record like any other.

A longer sweep commits each page together with its place, and leaves its lane after the first. So new dependants and
later updates of the row do not wait. Its record stays unfinished, which holds back the watermark, and after a crash
it goes on from that place. A later update ends it, and takes over from there to the end and then once round. To
start again from the top would never reach the last dependants of a row that keeps changing. Between its
pages it waits for the tasks that read its answers (`_task/headroom.py`).
"""

from typing import Final

from asyncstreams._codecs import Pending
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._formats.foreign import DEPENDANT, Sweeps, pack_referent, pack_side, unpack_referent
from asyncstreams._formats.rows import NO_CLOCK
from asyncstreams._formats.tables import unpack_pair
from asyncstreams._operators.stateful import Stateful, write
from asyncstreams._state.keyed import KeyState
from asyncstreams._state.pages import Page

_BYTES_A_PAGE: Final = 1 << 20  # Of answers.
_TOP: Final = b""


class _Sweep:
    def __init__(self, value: bytes | None, page: Page, goes_round: bool, has_begun: bool) -> None:
        self.value = value
        self.page = page
        self.goes_round = goes_round  # Whether it starts again from the top when it has reached the end.
        self.has_begun = has_begun  # Whether its value has been stored.


class Dependants(Stateful):
    def update(self, job: Job, item: Item, state: KeyState) -> Operator | None:
        if job.context is not None:
            self._go_on(job, item, state, job.context)
            return None
        dependant, data = unpack_pair(item.value)
        if dependant is None:
            self._begin(job, state, data)
            return None
        job.unskippable = True
        if job.letter is None:  # A letter lacks only its answer, and the dependant may have a newer ticket by now.
            job.task.pages.write(state.key, DEPENDANT + dependant, None if data is None else (data, NO_CLOCK, 0))
        if data is None:
            return None
        item.key = dependant
        item.value = pack_side(False, data, self._stored(state)[0], item.timestamp)
        item.path += self.tag
        return self.next

    def _begin(self, job: Job, state: KeyState, value: bytes | None) -> None:
        stored, sweeps = self._stored(state)
        own = sweeps.get(job.id())
        if own is None and value == stored:
            return
        place = max([place for place, _ in sweeps.values()], default=_TOP)
        after, goes_round = (place, place != _TOP) if own is None else own
        page = Page(state.key, after, max(1, _BYTES_A_PAGE // max(1, job.size)))
        job.context = _Sweep(value, page, goes_round, own is not None)
        raise _reading(job, page)

    def _go_on(self, job: Job, item: Item, state: KeyState, sweep: _Sweep) -> None:
        page = sweep.page
        if page.rows is None:
            raise _reading(job, page)
        stored, sweeps = self._stored(state)
        sweeps.pop(job.id(), None)
        if sweep.has_begun and stored != sweep.value:
            self._store(job, state, stored, sweeps)
            return
        self._answer(job, item, page.rows, sweep.value)
        if page.end is None and not sweep.goes_round:
            self._store(job, state, sweep.value, sweeps)
            return
        sweep.has_begun = True
        sweep.goes_round = sweep.goes_round and page.end is not None
        sweep.page = Page(state.key, page.end or _TOP, page.most)
        sweeps[job.id()] = (sweep.page.after, sweep.goes_round)
        self._store(job, state, sweep.value, sweeps)
        job.task.settle(job)
        job.task.leave_lane(job)
        if job.task.headroom.use(len(page.rows)):
            raise Pending(job.task.headroom.wait)
        raise _reading(job, sweep.page)

    def _answer(self, job: Job, item: Item, rows: list[tuple[bytes, bytes]], value: bytes | None) -> None:
        writer = self.next
        if writer is None:
            return
        for sub, ticket in rows:
            answer = item.child(pack_side(False, ticket, value, item.timestamp), self.tag + sub)
            answer.key = sub[len(DEPENDANT) :]
            writer.apply(job, answer)
        writer.done += len(rows)

    def _stored(self, state: KeyState) -> tuple[bytes | None, Sweeps]:
        row = state.get(self.prefix)
        return (None, {}) if row is None else unpack_referent(row[0])

    def _store(self, job: Job, state: KeyState, value: bytes | None, sweeps: Sweeps) -> None:
        is_needed = value is not None or bool(sweeps)
        write(job, state, self.store, self.prefix, (pack_referent(value, sweeps), NO_CLOCK, 0) if is_needed else None)


def _reading(job: Job, page: Page) -> Pending:
    job.task.pages.ask(page)
    return Pending(job.task.pages.read)
