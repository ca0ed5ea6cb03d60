"""From a page of stored rows to the pairs that a scan gives. After a `Pending` the page is decoded again."""

from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeAlias

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._formats.queries import Rows
from asyncstreams._formats.rows import Row
from asyncstreams._queries.prefixes import Prefix
from asyncstreams._state.global_store import GlobalStore
from asyncstreams._state.keyed import StoreInfo

Pairs: TypeAlias = list[tuple[Any, Any]]


def of_store(store: StoreInfo, read: Callable[[dict[bytes, Row], int], Any], prefix: Prefix, page: Rows) -> Pairs:
    nothing = read({}, 0)  # What a key without rows has: None, or a list of no windows.
    pairs: Pairs = []
    for raw, rows in groupby(page.rows, itemgetter(0)):
        key = _decoded(store.name, raw, store.key_codec.decode, raw)
        if not prefix.admits(key):
            continue
        value = _decoded(store.name, raw, read, {slot: row for _, slot, row in rows}, page.time)
        if store.is_map:
            pairs += [((key, entry_key), entry) for entry_key, entry in value.items()]
        elif value is not None and (nothing is None or value):
            pairs.append((key, value))
    return pairs


def of_global_table(
    table: GlobalStore, decode: Callable[[bytes], Any], prefix: Prefix, page: list[tuple[bytes, bytes]]
) -> Pairs:
    pairs: Pairs = []
    for raw, data in page:
        key = _decoded(table.topic, raw, table.keys.codec.decode, raw)
        if prefix.admits(key) and (value := _decoded(table.topic, raw, decode, data)) is not None:
            pairs.append((key, value))
    return pairs


def _decoded(name: str, key: bytes, codec: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return codec(*arguments)
    except Exception as error:
        raise AsyncStreamsError(
            f"The scan of {name} cannot decode the row with the key {key!r:.200}: {error}"
        ) from error
