"""The controls in force, as the status and `list` show them."""

from dataclasses import replace

from asyncstreams._api.control import Control
from asyncstreams._formats.controls import Override, Pause, Place, Selector, Skip
from asyncstreams._observe.commands import command, flag, key_flag, rate_text, readable, selector_flags
from asyncstreams._observe.text import key_text, printable
from asyncstreams._plan import Plan
from asyncstreams._topics.controls import Board


def in_force(plan: Plan, board: Board) -> list[Control]:
    """A skip is listed for as long as its record may still be unfinished."""
    found = [of_pause(plan, each) for each in board.all(Pause)]
    found += [_of_override(plan, each) for each in board.all(Override)]
    found += [of_skip(plan, each, board.taken_by(each)) for each in board.all(Skip)]
    return sorted(found, key=lambda control: control.since)


def of_pause(plan: Plan, pause: Pause) -> Control:
    selector = pause.selector
    name = printable(selector.name)
    return Control(
        kind="pause",
        summary=f"{subject(selector)} is paused.",
        since=pause.at / 1000,
        reason=printable(pause.reason),
        undo=command(plan, "resume", *selector_flags(selector)),
        key=_key(selector.keys),
        tenant=name if selector.kind == "tenant" else None,
        step=name if selector.kind == "step" else None,
        topic=name if selector.kind == "topic" else None,
    )


def of_skip(plan: Plan, skip: Skip, place: Place | None) -> Control:
    key = _key(skip.keys)
    summary = f"A skip waits for the oldest unfinished record of key '{key}'."
    control = Control(kind="skip", summary=summary, since=skip.at / 1000, reason=printable(skip.reason), key=key)
    if place is None:
        return replace(control, undo=command(plan, "unskip", key_flag(skip.keys)))
    topic = printable(place.topic)
    summary = f"A skip takes {topic}[{place.number}] offset {place.offset}, of key '{key}'."
    return replace(control, summary=summary, topic=topic, partition=place.number, offset=place.offset)


def _of_override(plan: Plan, override: Override) -> Control:
    rate = rate_text(override.rate) if override.rate else None
    value = override.concurrency or rate or f"{override.timeout:g} s"
    return Control(
        kind="set",
        summary=f"The {override.option} of step {printable(override.step)} is set to {value}.",
        since=override.at / 1000,
        reason=printable(override.reason),
        undo=command(plan, "unset", flag("step", override.step)),
        step=printable(override.step),
        concurrency=override.concurrency,
        rate=rate,
        timeout=override.timeout,
    )


def _key(keys: tuple[bytes, ...]) -> str | None:
    text = readable(keys)
    return key_text(next(iter(keys), None) if text is None else text.encode())


def subject(selector: Selector) -> str:
    match selector.kind:
        case "app":
            return "The whole app"
        case "key":
            return f"Key '{_key(selector.keys)}'"
        case "tenant":
            return f"Tenant '{printable(selector.name)}'"
        case _:
            return f"{selector.kind.capitalize()} {printable(selector.name)}"
