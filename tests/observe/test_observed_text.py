"""Values and secrets stay out of the status, keys are only ever text, and log lines say where they came from."""

import asyncio
import io
import json
import logging
import logging.handlers
import queue
from dataclasses import dataclass

import pydantic
import pytest

from asyncstreams import Retry, Topology
from asyncstreams._cli.top import render
from asyncstreams.monitoring import JsonFormatter, PositionFilter
from asyncstreams.testing import Harness

CARD = "4111222233334444"
log = logging.getLogger("shop")


@dataclass
class Payment:
    card: str


class Strict(pydantic.BaseModel):
    card: bool


def raising(message):
    def fail(payment):
        raise OSError(message)

    return fail


async def stuck_on(step, key="a", **settings):
    topology = Topology("app", **settings)
    topology.source("in", key=bytes, value=Payment).map(step, retry=Retry(None), name="pay")
    async with Harness(topology) as harness:
        await harness.send("in", Payment(CARD), key=key if isinstance(key, bytes) else key.encode())
        await harness.advance(15)
        return harness.status()


@pytest.mark.parametrize(
    ("step", "shown"),
    [
        (raising("the bank doesn't answer"), "OSError: the bank doesn't answer"),
        (raising(f"declined {CARD} twice"), "OSError: declined *** twice"),
        (raising(f"declined pan_{CARD}."), "OSError: declined pan_***."),
        (raising("it said {'name': 'hunter2'} again"), "OSError: it said *** again"),
        (raising('it said "hunter2'), "OSError: it said ***"),
        (
            raising("GET https://me:hunter2@bank.example/v1?t=hunter2 failed"),
            "OSError: GET https://bank.example failed",
        ),
        (raising("refused Bearer hunter2"), "OSError: refused Bearer ***"),
        (raising("cannot log in with s3same"), "OSError: cannot log in with ***"),
        (raising("failed\nDETAIL: hunter2"), "OSError: failed"),
        (lambda payment: {}[payment.card[:8]], "KeyError: ***"),
        (lambda payment: Strict(card=payment.card), "ValidationError: 1 validation error for Strict"),
    ],
)
async def test_an_error_is_shown_without_values_or_secrets(step, shown, caplog):
    status = await stuck_on(step, sasl_password="s3same")
    assert status.partitions[0].oldest.error == shown
    assert shown.partition(":")[0] in caplog.text
    for hidden in (CARD[:8], "hunter2", "s3same"):
        assert hidden not in repr(status) + caplog.text


async def test_a_key_cannot_steer_a_terminal_or_forge_a_log_line(caplog):
    status = await stuck_on(raising("no\x1b[2J"), key="é\x1b[2J\r\n\x9b\u202e".encode() + b"\xff" + b"x" * 500)
    assert status.partitions[0].oldest.key.startswith(r"é\x1b[2J\r\n\x9b\u202e\xffxx")
    assert len(status.partitions[0].oldest.key) < 130
    assert all(line.isprintable() for line in [*render(status, 100), *caplog.messages])


@pytest.fixture
def logged():
    """`logged(formatter)` starts to capture the app's log, and gives a function that returns the lines."""
    handler = logging.StreamHandler(stream := io.StringIO())

    def start(formatter):
        handler.setFormatter(formatter)
        handler.addFilter(PositionFilter())
        log.addHandler(handler)
        return lambda: stream.getvalue().splitlines()

    yield start
    log.removeHandler(handler)


async def test_a_handlers_lines_carry_the_position_wherever_it_runs(logged):
    async def later(value):
        await asyncio.sleep(2 - value)
        log.warning("async %d", value)
        return value

    lines, topology = logged(logging.Formatter("%(position)s%(message)s")), Topology("app")
    source = topology.source("in", value=int).for_each(lambda value: log.warning("plain %d", value), name="first")
    threaded = source.map(later).for_each(lambda value: log.warning("thread %d", value), run_in="thread", name="third")
    threaded.map_batch(lambda values: log.warning("batch"), size=2, wait=5, name="last")
    async with Harness(topology) as harness:
        for value in (0, 1):
            await harness.send("in", value, key=f"k{value}")
        await harness.advance(2)
        log.warning("outside")
    assert lines() == [
        "[first in[0]@0] plain 0",
        "[first in[0]@1] plain 1",
        "[later in[0]@1] async 1",
        "[third in[0]@1] thread 1",
        "[later in[0]@0] async 0",
        "[third in[0]@0] thread 0",
        "[last] batch",
        "outside",
    ]


async def test_json_lines_hold_the_position_extras_and_traceback(logged):
    def note(value):
        log.warning("two\nlines", extra={"user": 7, "topic": "mine"}, exc_info=ValueError("why"))
        log.warning("odd", extra={"odd": {(1, 2): float("nan")}})

    lines, topology = logged(JsonFormatter()), Topology("app")
    topology.source("in").for_each(note)
    async with Harness(topology) as harness:
        await harness.send("in", 1, key='"k"')
    first, second = map(json.loads, lines())
    assert first.pop("time").endswith("+00:00")
    assert first == {
        "level": "warning",
        "logger": "shop",
        "message": "two\nlines",
        "user": 7,
        "exception": "ValueError: why",
        "step": "note",
        "topic": "in",
        "partition": 0,
        "offset": 0,
        "key": '"k"',
    }
    assert (second["message"], second["offset"]) == ("odd", 0)


async def test_the_position_survives_a_queue():
    handler = logging.handlers.QueueHandler(records := queue.Queue())
    handler.addFilter(PositionFilter())
    topology = Topology("app")
    topology.source("in").for_each(lambda _: handler.handle(logging.makeLogRecord({"name": "shop"})))
    async with Harness(topology) as harness:
        await harness.send("in", 1, key="k")
    assert json.loads(JsonFormatter().format(records.get_nowait()))["key"] == "k"
