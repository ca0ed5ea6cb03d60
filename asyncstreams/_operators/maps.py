"""A `MapStore`: each entry is a row, whose sub is the entry's key. So a write logs and saves that entry alone."""

from typing import Any

from asyncstreams._api.context import KeyMap
from asyncstreams._api.durations import MAX_TIME
from asyncstreams._api.store import MapStore
from asyncstreams._codecs import StateCodec, codec_for, state_codec
from asyncstreams._codecs.keys import CanonicalForm
from asyncstreams._core.job import Job
from asyncstreams._formats import Unreadable
from asyncstreams._formats.rows import EVENT, MAX_SUB_BYTES, NO_CLOCK, Row
from asyncstreams._operators.stateful import check_size, state_of
from asyncstreams._state.keyed import KeyState, StoreInfo
from asyncstreams._state.large_keys import MOST_FOR_A_KEY, LargeKeys
from asyncstreams._state.values import StoredValues


def check_room(large_keys: LargeKeys, state: KeyState, store: StoreInfo, more: int, fix: str) -> None:
    if state.size + more > large_keys.most:
        more_memory = "" if large_keys.most == MOST_FOR_A_KEY else ", or set cache_bytes above that"
        raise ValueError(
            f"This key has {len(state.entries(store)):,} entries in {store.name}, and its state would take more than "
            f"the {large_keys.most:,} bytes of memory that one key may. {fix}{more_memory}."
        )


def _is_live(row: Row | None, time: int) -> bool:
    return row is not None and not (row[1] and row[2] <= time)


class BoundMap:
    def __init__(self, declared: MapStore[Any, Any], store: StoreInfo, large_keys: LargeKeys) -> None:
        self.store = store
        self.large_keys = large_keys
        self.codec = StoredValues(state_codec(declared._type, store.topic, store.name, declared._upgrade))
        self.ttl = 0 if declared._ttl is None else max(1, round(declared._ttl * 1000))
        self._key_type = declared._key
        self._keys = codec_for(declared._key, store.topic, is_key=True)
        self._stored_keys = StateCodec(self._keys, f"the keys of {store.name}")
        self._form = CanonicalForm(declared._key, store.topic)

    def slot(self, key: Any) -> bytes:
        """Equal keys have one slot."""
        data = self._keys.encode(key)
        if type(key) is not self._key_type or (type(key) is not str and type(key) is not int):
            self._check_key(key, data)
            data = self._form.of(key, data) or data
        return self.store.prefix + data

    def value(self, slot: bytes, row: Row) -> Any:
        try:
            return self.codec.decode(row[0])
        except Unreadable as error:
            entry = slot.removeprefix(self.store.prefix)[:100].decode(errors="backslashreplace")
            raise Unreadable(f"At the entry {entry!r}: {error}") from error.__cause__

    def pairs(self, rows: dict[bytes, Row], time: int) -> list[tuple[Any, Any]]:
        """In the order of their slots, which a restore does not change."""
        prefix = self.store.prefix
        slots = sorted([slot for slot, row in rows.items() if slot.startswith(prefix) and _is_live(row, time)])
        return [(self._stored_keys.decode(slot[len(prefix) :]), self.value(slot, rows[slot])) for slot in slots]

    def read(self, found: dict[bytes, Row], time: int) -> Any:
        return dict(self.pairs(found, time))

    def _check_key(self, key: Any, data: bytes) -> None:
        """`items` must give back an equal key, and `app.get` puts it in a dict."""
        subject = f"The keys of {self.store.name}"
        try:
            back = self._keys.decode(data)
        except Exception:
            back = None
        if back is None or back != key:
            raise ValueError(f"{subject} are of type {self._keys.name}, which cannot hold {key!r:.80}.")
        try:
            hash(back)
        except TypeError:
            raise ValueError(f"{subject} must be hashable. Use a tuple or a frozen class.") from None


class LiveMap(KeyMap[Any, Any]):
    """One attempt's view: the key's entries, under the writes that its context has buffered."""

    def __init__(self, context: Any, job: Job, timestamp: int, bound: BoundMap) -> None:
        self._context = context
        self._writes: dict[bytes, tuple[StoreInfo, Row | None]] = context._writes
        self._job = job
        self._bound = bound
        self._store = bound.store
        start = job.stamp if job.stamp >= 0 else timestamp
        self._due = min(MAX_TIME - 1, start + bound.ttl) if bound.ttl else 0
        self._added = 0  # How many more entries there are for those writes.
        self._grown = 0  # And how many more bytes.

    def get(self, key: Any, default: Any = None) -> Any:
        slot = self._bound.slot(key)
        row = self._row(slot)
        if row is None or not _is_live(row, self._job.stamp):
            return default
        try:
            return self._bound.value(slot, row)
        except Unreadable as error:
            self._context._met_unreadable(error)
            raise

    def set(self, key: Any, value: Any) -> None:
        slot = self._bound.slot(key)
        data = self._bound.codec.dump(value)
        if data is None:
            self._write(slot, None)
            return
        if len(slot) - len(self._store.prefix) > MAX_SUB_BYTES:
            raise ValueError(f"A key in {self._store.name} takes at most {MAX_SUB_BYTES} bytes, unlike {key!r:.80}")
        check_size(self._job, self._store, slot, data)
        self._write(slot, (data, EVENT if self._due else NO_CLOCK, self._due))

    def delete(self, key: Any) -> None:
        self._write(self._bound.slot(key), None)

    def items(self) -> list[tuple[Any, Any]]:
        rows = state_of(self._job).entries(self._store).copy()
        for slot, (_, row) in self._writes.items():
            if row is None:
                rows.pop(slot, None)
            else:
                rows[slot] = row
        try:
            return self._bound.pairs(rows, self._job.stamp)
        except Unreadable as error:
            self._context._met_unreadable(error)
            raise

    def __len__(self) -> int:
        """Behind a repartition, entries can have expired for this record and not yet for its task."""
        state = state_of(self._job)
        return len(state.entries(self._store)) - state.count_due(self._store, self._job.stamp) + self._added

    def __copy__(self) -> "LiveMap":
        return self

    def _row(self, slot: bytes) -> Row | None:
        written = self._writes.get(slot)
        return state_of(self._job).entries(self._store).get(slot) if written is None else written[1]

    def _write(self, slot: bytes, row: Row | None) -> None:
        self._context._require_changeable()
        old = self._row(slot)
        state = state_of(self._job)
        growth = state.entry_cost(slot, row) - state.entry_cost(slot, old)
        if growth > 0:
            fix = "Delete entries, give the store a ttl or spread them over more keys"
            check_room(self._bound.large_keys, state, self._store, self._grown + growth, fix)
        self._grown += growth
        self._added += int(row is not None) - int(_is_live(old, self._job.stamp))
        self._writes[slot] = (self._store, row)
