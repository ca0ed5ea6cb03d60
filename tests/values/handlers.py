"""Handlers that pool processes import."""

from contextlib import suppress

from asyncstreams import Store

counted = Store("kept", int)
listed = Store("kept", list[str])
tallies = Store("tallies", dict)


def count(record, ctx):
    ctx.state(counted).set(ctx.state(counted).get(0) + 1)


def append(record, ctx):
    """The value says what it does about state that cannot be read."""
    names = []
    if record.value == "raises":
        names = ctx.state(listed).get([])
    elif record.value == "catches":
        with suppress(Exception):
            names = ctx.state(listed).get([])
    elif record.value == "replaces":
        try:
            names = ctx.state(listed).get([])
        except Exception:
            raise OSError("something else") from None
    ctx.state(listed).set([*names, record.value])


def address(record, ctx):
    notice = record.value
    if "status" in notice:
        ctx.state(tallies).set({notice["status"]: 1})
    for person in notice.pop("people"):
        notice["to"] = [person]
        ctx.emit(notice)


def keep(store, record, ctx):
    """Stores a key's first value, and emits it for each later record."""
    kept = ctx.state(store).get()
    if kept is None:
        ctx.state(store).set(record.value)
    else:
        ctx.emit(kept)
