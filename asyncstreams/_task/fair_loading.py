"""Whose parked records come back next, in a stage with tenants.

The disk sorts queues by the time until which they rest. One that does not rest has its tenant's *band* for that time:
a small number made of the name, and so long past. Each tenant's queues are thus together, and a round reads a few
from each band, however many it has.

A tenant may bring back records while it has fewer in memory than there is room left. One alone gets half of the room,
and tenants whose records do not finish always leave some for the next. Nor does it bring back many more than could
run, since each job in memory makes the collector's pauses longer.
"""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping
from itertools import groupby, zip_longest

from asyncstreams._calls.tenants import Pause
from asyncstreams._core.job import Job
from asyncstreams._formats.rows import BANDS, PARKED_KEY, band_of
from asyncstreams._state.local import LocalState

_KEYS_A_READ = 200
_MOST_CURSORS = 10_000
_FOR_EACH_SLOT = 4
_ALWAYS_ENOUGH = 1000  # Batches take many records in few slots.


class FairLoading:
    """`caught_up` is told of each band that has no more queues than may come back at once."""

    def __init__(
        self,
        state: LocalState,
        paused: Mapping[str, Pause],
        slots: int,
        room: Callable[[], int],
        is_busy: Callable[[bytes], bool],
        caught_up: Callable[[int], object],
    ) -> None:
        self.held_back = False  # Whether the last round left queues that are due.
        self.brought_back = 0
        self._state = state
        self._paused = paused
        self._most = max(_ALWAYS_ENOUGH, _FOR_EACH_SLOT * slots)
        self._room = room
        self._is_busy = is_busy
        self._caught_up = caught_up
        self._next_band = 0
        self._cursors: dict[int, bytes] = {}  # Where each band goes on, so that a tenant's keys take turns too.
        self._bands: dict[int, int] = {}  # Of the jobs that have come back, by their entries.
        self._counts: Counter[int] = Counter()
        self._names: dict[int, str | None] = {}

    def entered(self, job: Job, tenant: str | None) -> None:
        self._bands[job.entry] = band = band_of(tenant)
        self.brought_back += 1
        self._counts[band] += 1
        self._names[band] = tenant

    def left(self, job: Job) -> None:
        if (band := self._bands.pop(job.entry, None)) is not None:
            self._counts[band] -= 1
            if not self._counts[band]:
                del self._counts[band], self._names[band]

    def allowance(self, tenant: str | None) -> int:
        """How many more of its records may come back now. A paused tenant has one in memory, to show the pause."""
        band = band_of(tenant)
        return int(band not in self._counts) if tenant in self._paused else self._allowance(band)

    def in_the_way(self, lanes: list[list[Job]]) -> list[list[Job]]:
        """Some lanes of each tenant that has all it may, and other keys waiting. Those get their turn if these go."""
        by_band: defaultdict[int, list[list[Job]]] = defaultdict(list)
        for lane in lanes:
            band = self._bands[lane[0].entry]
            if band in self._cursors and self._counts[band] > 1 and not self._worth_reading(band):
                by_band[band].append(lane)
        return [lane for own in by_band.values() for lane in own[: 1 + len(own) // 4]]

    async def go_round(self, load: Callable[[list[bytes]], Awaitable[bytes | None]]) -> None:
        """Goes on with the round until it ends or there is no room. `load` returns a key if it has left some out."""
        self.held_back = self._next_band > 0
        while self._room():
            found = await self._dues((self._next_band, b""))
            bands = {band: [key for _, key in each] for band, each in groupby(found, lambda pair: pair[0])}
            cut_short = found[-1][0] if len(found) == _KEYS_A_READ else None
            chosen: list[list[bytes]] = []
            for band, keys in list(bands.items())[: self._room()]:
                chosen.append(await self._choose(band, keys, is_whole=band != cut_short))
                self._next_band = band + 1
            in_turns = [key for turn in zip_longest(*chosen) for key in turn if key is not None]
            if await load(in_turns) is not None:
                self.held_back = True
            if not found or (cut_short is None and self._next_band > found[-1][0]):
                self._next_band = 0
                return
        self.held_back = True

    async def _choose(self, band: int, keys: list[bytes], *, is_whole: bool) -> list[bytes]:
        """`keys` are the band's first."""
        allowance = self._worth_reading(band)
        cursor = self._cursors.pop(band, b"")
        later = [key for key in keys if key >= cursor]
        if not is_whole and cursor and allowance:
            later = [key for due, key in await self._dues((band, cursor)) if due == band]
        candidates = list(dict.fromkeys([*later, *keys] if is_whole or len(later) < _KEYS_A_READ else later))
        idle = [key for key in candidates if not self._is_busy(key)]
        if is_whole and len(idle) <= allowance:
            self._caught_up(band)
            return idle
        chosen = idle[:allowance]
        if allowance and candidates:
            cursor = (chosen or candidates)[-1] + b"\0"
        self._cursors[band] = cursor
        if len(self._cursors) > _MOST_CURSORS:
            del self._cursors[next(iter(self._cursors))]
        self.held_back = True
        return chosen

    def _worth_reading(self, band: int) -> int:
        """Its allowance, unless that is too small to pay for a read."""
        allowance = 0 if self._names.get(band) in self._paused else self._allowance(band)
        return allowance if allowance >= min(_KEYS_A_READ, self._counts[band] // 8) else 0

    def _allowance(self, band: int) -> int:
        count = self._counts[band]
        return max(0, min(self._most - count, (self._room() - count + 1) // 2))

    async def _dues(self, start: tuple[int, bytes]) -> list[tuple[int, bytes]]:
        found = await self._state.offload(self._state.disk.dues, PARKED_KEY, start, _KEYS_A_READ)
        return [(due, key) for due, key in found if due < BANDS]
