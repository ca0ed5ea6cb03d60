"""A stateful handler for pool processes."""

from asyncstreams import Reject, RetryAfter, Store

total = Store("total", int)


def add(record, ctx):
    ctx.state(total).set(ctx.state(total).get(0) + record.value)
    ctx.schedule("flush", after=60, clock="wall")
    ctx.emit([record.key, ctx.state(total).get(), ctx.attempt, ctx.id == record.id], headers={"from": "pool"})
    if record.value == 2 and ctx.attempt == 1:
        raise OSError
    if record.value == 4:
        raise Reject("four")
    if record.value == 8:
        raise RetryAfter(1e6)


def flush(timer, ctx):
    ctx.emit([timer.name, ctx.state(total).get()])
    ctx.state(total).delete()


def look(record, ctx):
    ctx.emit([record.key if record.value == 1 else ctx.state(total).get() if record.value == 2 else "neither"])
