"""The `Record` that handlers get: a view of a job's item that works nothing out until it is asked."""

from typing import Any

from asyncstreams._api.record import HeaderPairs, Record, WithBadKey
from asyncstreams._core.job import Item, Job


class LiveRecord(Record[Any, Any]):
    def __init__(self, job: Job, item: Item) -> None:
        self._job = job
        self._item = item
        self._given = item.value

    @property
    def value(self) -> Any:
        return self._given

    @property
    def key(self) -> Any:
        return self._item.key_codec.load(self._item.key)

    @property
    def headers(self) -> HeaderPairs:
        return tuple(self._item.headers)

    @property
    def timestamp_ms(self) -> int:
        return self._item.timestamp

    @property
    def topic(self) -> str:
        return self._job.partition.topic

    @property
    def partition(self) -> int:
        return self._job.partition.number

    @property
    def offset(self) -> int:
        return self._job.record.offset if self._job.record else -1

    @property
    def id(self) -> str:
        return self._job.id(self._item.path).hex()

    @property
    def replayed(self) -> bool:
        return self._job.replayed

    def _with_value(self, value: Any) -> Record[Any, Any]:
        return LiveRecord(self._job, self._item.child(value, b""))

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            key = None if self._item.key is None else self.key
        except Exception as error:
            return WithBadKey, (f"The key cannot be decoded. {type(error).__name__}: {error}", *self._rest())
        return Record, (key, *self._rest())

    def _shown_key(self) -> str:
        return repr(self._item.key)
