"""From what an operator names to a selector, checked against the topology."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from asyncstreams._api.errors import UsageError
from asyncstreams._codecs import Pending, codec_for, take_apart
from asyncstreams._codecs.keys import CanonicalForm
from asyncstreams._config.settings import nearest
from asyncstreams._formats.controls import Selector
from asyncstreams._plan import Input, Node
from asyncstreams._topics.layout import Layout

_LONGEST_KEY = 65_536
_LONGEST_NAME = 255


class KeyText(NamedTuple):
    """A key as it was typed: the text of a string, or else JSON. It also stands for its own bytes."""

    text: str


def one_of(given: Mapping[str, Any]) -> tuple[str, Any] | None:
    """The selector among the arguments. `None` is refused, or a missing value would select the whole app."""
    chosen = [(kind, value) for kind, value in given.items() if value is not ...]
    if len(chosen) > 1:
        raise UsageError(f"A control takes one selector, not {' and '.join(kind for kind, _ in chosen)}.")
    for kind, value in chosen:
        if value is None:
            raise UsageError(f"A control's {kind} cannot be None. To select the whole app, leave it out.")
        if kind != "key":
            require_text(value, f"A control's {kind}", _LONGEST_NAME)
    return chosen[0] if chosen else None


def require_text(value: object, what: str, most: int) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{what} must be a str, not {type(value).__name__}.")
    try:
        size = len(value.encode())
    except UnicodeError:
        raise UsageError(f"{what} is not valid Unicode.") from None
    if size > most:
        raise UsageError(f"{what} may have {most:,} bytes, and this one has {size:,}.")
    return value


def check(layout: Layout, selector: Selector) -> None:
    """Refuses a selector that nothing in the topology could match."""
    nodes = layout.plan.nodes
    if selector.kind == "step":
        _require(selector.name, [node.name for node in nodes if node.build or node.input], "step", "steps")
    elif selector.kind == "topic":
        _require(selector.name, layout.inputs, "source or table topic", "topics that it reads")
    elif selector.kind == "tenant" and not any(stage.has_tenants for stage in layout.plan.stages):
        raise UsageError("The topology has no tenants. Give a source or a key_by tenant=, or select by key.")


def skippable_topics(layout: Layout, topic: str | None, *, has_dead_letters: bool) -> list[str]:
    """A change on its way from one table to another may wait as a dead letter, but must not be lost."""
    changes = layout.plan.table_changes
    topics = [each for each in layout.inputs if has_dead_letters or each not in changes]
    if topic is None:
        return topics
    check(layout, Selector("topic", topic))
    if topic not in topics:
        raise UsageError(
            f"{topic} carries a table's changes, and a table would stay wrong without one. Set dead_letter."
        )
    return [topic]


def tunable_step(layout: Layout, name: str) -> Node:
    nodes = {node.name: node for node in layout.plan.nodes if node.function}
    _require(name, nodes, "step with options", "steps that have them")
    return nodes[name]


def _require(name: str, known: Collection[str], what: str, plural: str) -> None:
    if name not in known:
        listed = ", ".join(known) or "none"
        raise UsageError(f"The topology has no {what} called {name!r}.{nearest(name, known)} The {plural}: {listed}.")


async def key_forms(layout: Layout, key: object, topics: Collection[str]) -> tuple[bytes, ...]:
    """The key as each of the topics whose type it fits would hold it. Bytes stand for themselves."""
    forms = [key] if isinstance(key, bytes) else []
    if isinstance(key, KeyText):
        forms.append(key.text.encode(errors="surrogateescape"))
    for topic in () if isinstance(key, bytes) else topics:
        with suppress(ValueError):
            forms += await _patiently(partial(_written, layout.feeds[topic].input, topic, key))
    if not forms:
        types = sorted({codec_for(layout.feeds[topic].input.key, topic, is_key=True).name for topic in topics})
        raise UsageError(f"A {type(key).__name__} does not fit the type of the app's keys, {' or '.join(types)}.")
    if (size := max(map(len, forms))) > _LONGEST_KEY:
        raise UsageError(f"A control's key may have {_LONGEST_KEY:,} bytes, and this one has {size:,}.")
    return tuple(dict.fromkeys(forms))


def _written(entry: Input, topic: str, key: Any) -> list[bytes]:
    codec = codec_for(entry.key, topic, is_key=True)
    if isinstance(key, KeyText):
        is_text = take_apart(entry.key).base is str
        key = key.text if is_text else codec_for(entry.key, topic, is_key=True, as_json=True).decode(key.text.encode())
    data = codec.encode(key)
    codec.decode(data)
    canonical = CanonicalForm(entry.key, topic).of(key, data) if entry.kind == "repartition" else None
    return [data] if canonical is None else [data, canonical]


async def _patiently(encode: Callable[[], list[bytes]]) -> list[bytes]:
    """Waits for any schema. Raises `ValueError` if the key does not fit."""
    while True:
        try:
            return encode()
        except Pending as pending:
            await pending.wait()
        except Exception as error:
            raise ValueError(error) from error
