"""One value of each stored format, with the functions that write and read it."""

import json
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from asyncstreams import DeadLetter, Record, Windowed
from asyncstreams._api.durations import utc
from asyncstreams._codecs.fingerprints import fingerprint
from asyncstreams._core.inputs import Copy
from asyncstreams._formats import (
    checkpoints,
    controls,
    foreign,
    letters,
    manifest,
    membership,
    names,
    progress,
    queries,
    reports,
    rows,
    sightings,
    stamps,
    tables,
)
from asyncstreams._formats.attempts import Attempts, Waiting
from asyncstreams._formats.progress import Progress, Spill

GOLDEN = Path(__file__).with_name("golden")
NOON = 1_767_268_800_000
ID = bytes(range(16))
MEMBERS = [
    *("id", b"id", 7, None, 2.5, 10**20, UUID(bytes=ID), utc(NOON), utc(NOON).date(), timedelta(1)),
    *((1,), [1], {1}, {"id": 1}, Windowed(1, 2, 3)),
]


class Sample(NamedTuple):
    value: Any
    write: Callable[[Any], bytes]
    read: Callable[[bytes], Any]


def shown(data):
    """Bytes as text that a diff can be read in."""
    return None if data is None else data.decode("latin-1")


def raw(text):
    return None if text is None else text.encode("latin-1")


def load(name):
    return json.loads((GOLDEN / name).read_text())


def write_progress(value):
    return progress.encode(value, progress.encode_detail(value)).encode()


def read_progress(data):
    summary = progress.decode_summary(data.decode())
    return progress.decode(summary, summary.detail)


def write_letter(value):
    return json.dumps([(name, shown(data)) for name, data in letters.encode_headers(*value)]).encode()


def read_letter(data):
    return letters.decode(Copy(0, b"k", b"v", 0, [(name, raw(text)) for name, text in json.loads(data)]))


def row_key(key, sub):
    return Sample((key, sub), lambda value: rows.encode_key(*value), rows.decode_key)


LETTER = DeadLetter(
    Record(b"k", b"v", [("trace", b"\xff"), ("empty", None)], NOON, "orders", 3, 42, ID.hex()),
    step="score",
    error="ValueError: é",
    attempts=5,
    id=ID.hex(),
)
WAITING = Waiting(
    NOON + 86_400_000,
    [Attempts("notify", b"/split:2", 7, NOON - 5, "OSError", "é"), Attempts("look-up", b"", 0, NOON, "RetryAfter")],
)
OFFER = membership.Subscription(
    1, "exactly_once 0a1b2c3d", NOON, [[["a", "b"]], [["c"]]], [("a", 0)], 7, "http://w1:8080"
)
CONTROLS = {
    "pause of a key": controls.Pause(NOON, controls.Selector("key", keys=(b"42", b"\0\0\0*")), "ticket é"),
    "pause of a tenant": controls.Pause(NOON, controls.Selector("tenant", "acme")),
    "pause of the app": controls.Pause(NOON, controls.Selector("app")),
    "override of a concurrency": controls.Override(NOON, "score", concurrency=8),
    "override of a rate": controls.Override(NOON, "score", rate=controls.Rate(100.0, 1.0, "app"), reason="quota"),
    "override of a timeout": controls.Override(NOON, "score", timeout=0.5),
    "retry": controls.RetryNow(NOON, controls.Selector("step", "score")),
    "skip": controls.Skip(NOON, "00ff-3", (b"alice",), {"orders": [0, 43]}, "bad address"),
    "answer with a record": controls.Answer(NOON, "00ff-3", "0a1b-4", controls.Place("orders", 1, 42, NOON)),
    "answer with none": controls.Answer(NOON, "00ff-3", "2c3d-4", none_in=(("orders", 1),)),
}

SAMPLES = {
    "progress with nothing unfinished": Sample(Progress(3_000_000_000), write_progress, read_progress),
    "progress with every field": Sample(
        Progress(
            position=120,
            gaps=[(100, 102), (110, 111)],
            stamps={100: (NOON, NOON), 110: (NOON + 5, NOON + 9)},
            time=NOON + 20,
            high=NOON + 30,
            upstream={2**64 - 1: (NOON, stamps.IDLE, 77)},
            parked=4,
            timers_due=True,
        ),
        write_progress,
        read_progress,
    ),
    "progress that has spilled": Sample(
        Spill(8, 10, 0xDEADBEEF),
        lambda spill: progress.encode(Progress(120, [(100, 102)]), spill).encode(),
        lambda data: progress.decode_summary(data.decode()).detail,
    ),
    "changelog key": row_key(b"alice", b""),
    "changelog key that is empty": row_key(b"", b""),
    "changelog key with a sub": row_key(b"alice", rows.ordered(NOON) + rows.ordered(-1)),
    "row": Sample((b"12", rows.NO_CLOCK, 0), rows.encode_row, rows.decode_row),
    "row due in event time": Sample((b"12", rows.EVENT, NOON), rows.encode_row, rows.decode_row),
    "row due by the wall clock": Sample((b"", rows.WALL, NOON), rows.encode_row, rows.decode_row),
    "timer": Sample(rows.TimerRow(NOON + 900, NOON, ID), rows.pack, rows.unpack_timer),
    "record of a join": Sample(rows.JoinRow(b"{}", [("trace", None)], True), rows.pack, rows.unpack_join),
    "pair of a table": Sample((b"{}", None), lambda pair: tables.pack_pair(*pair), tables.unpack_pair),
    "group of a table": Sample((3, 2**32 - 1, b"12"), lambda group: tables.pack_group(*group), tables.unpack_group),
    "row of distinct": Sample(NOON, sightings.pack_sighting, sightings.unpack_sighting),
    "side of a join": Sample((True, ID[:8], b"{}", NOON), lambda side: foreign.pack_side(*side), foreign.unpack_side),
    "right-hand row of a join": Sample(
        (b"{}", {ID: (b"d17", True)}), lambda row: foreign.pack_referent(*row), foreign.unpack_referent
    ),
    "parked queue": Sample(rows.ParkedQueue(-3, 2, 500, NOON), rows.pack_queue, rows.unpack_queue),
    "parked queue that waits for a retry": Sample(
        rows.ParkedQueue(0, 2, 500, NOON, WAITING), rows.pack_queue, rows.unpack_queue
    ),
    "parked queue of a source with supersede": Sample(
        rows.ParkedQueue(0, 2, 500, NOON, None, {"hooks": 1}), rows.pack_queue, rows.unpack_queue
    ),
    "parked queue of a tenant": Sample(
        rows.ParkedQueue(0, 2, 500, NOON, None, None, "acme"), rows.pack_queue, rows.unpack_queue
    ),
    "progress with attempts": Sample(
        Progress(120, [(100, 102)], waiting={100: WAITING.without_messages()}), write_progress, read_progress
    ),
    "parked record": Sample(
        rows.ParkedRecord("hooks", 42, NOON, None, [("trace", b"1")], NOON + 1, NOON + 2), rows.pack, rows.unpack_parked
    ),
    "checkpoint": Sample(b'{"a":1}', checkpoints.encode_result, checkpoints.decode_result),
    "checkpoint of None": Sample(None, checkpoints.encode_result, checkpoints.decode_result),
    "row of a checkpoint": Sample((b"\1\0", rows.CHECKPOINT, NOON), rows.encode_row, rows.decode_row),
    "row of a dead letter with checkpoints": Sample((b"", rows.LETTER, NOON), rows.encode_row, rows.decode_row),
    "stamp": Sample(
        (stamps.LEADS | stamps.REPLAYED, NOON, 2**64 - 2, ID),
        lambda value: stamps.encode_stamp(*value),
        stamps.decode_stamp,
    ),
    "watermark": Sample(stamps.Watermark(9, NOON, stamps.BUSY, 77), stamps.encode_watermark, stamps.decode_watermark),
    "dead letter": Sample(("shop", LETTER), write_letter, read_letter),
    "manifest": Sample(
        {
            "shop.n.changelog": manifest.Entry("store", 12, "00ff00ff00ff00ff"),
            "shop.hooks.parked": manifest.Entry("parked", 2, "0123456789abcdef", "hooks"),
        },
        manifest.encode,
        manifest.decode,
    ),
    "report of a worker": Sample(
        reports.Report("web-1 pid 7", NOON, {"group": "shop", "verdict": {"kind": "none", "summary": "All is well."}}),
        reports.encode,
        reports.decode,
    ),
    **{name: Sample(record, controls.encode, controls.decode) for name, record in CONTROLS.items()},
    "offer": Sample(OFFER, membership.encode, membership.decode_subscription),
    "terms": Sample(
        membership.Assignment(1, False, {"a": 2}, {"a": [0, 1]}, ["http://w1:8080", None], OFFER.gist),
        membership.encode,
        membership.decode_assignment,
    ),
    "offer with holdings": Sample(
        msgspec.structs.replace(
            OFFER, holdings=membership.Holdings([("a", 0)], [("a", 0), ("c", 1)], [("c", 1)], [0, 1], 2, True)
        ),
        membership.encode,
        membership.decode_subscription,
    ),
    "offer with queries": Sample(
        msgspec.structs.replace(OFFER, queries="10.0.0.5:7070"), membership.encode, membership.decode_subscription
    ),
    "terms with queries": Sample(
        membership.Assignment(
            *(1, False, {"a": 2}, {"a": [0, 1]}, ["http://w1:8080", None], OFFER.gist), queries=["10.0.0.5:7070", None]
        ),
        membership.encode,
        membership.decode_assignment,
    ),
    "query for a key": Sample(queries.Get("n", [0, 2], b"ada"), queries.encode, queries.decode_request),
    "query for a page": Sample(queries.Scan("n", 1, (b"a", b""), b"b", True), queries.encode, queries.decode_request),
    "reply with rows": Sample(
        queries.Rows([(b"ada", b"n\0", (b"7", rows.EVENT, NOON))], NOON, (b"ada\0", b"")),
        queries.encode,
        queries.decode_reply,
    ),
    "reply that declines": Sample(queries.Declined("It has moved.", False), queries.encode, queries.decode_reply),
    "terms with moves": Sample(
        membership.Assignment(
            *(1, False, {"a": 2}, {"a": [0, 1]}, ["http://w1:8080", None], OFFER.gist),
            membership.Moves([("a", 1)], [("a", 1)], [("a", 0)], True, True, True),
        ),
        membership.encode,
        membership.decode_assignment,
    ),
}


def derived_names():
    """What is worked out again at each start, and so must come out the same."""
    return {
        "changelog": names.changelog("shop", "n"),
        "query identity": queries.identity("shop", "10.0.0.5:7070").hex(),
        "query signature": queries.signature(queries.connection_key("secret", ID, ID[::-1]), 3, b"message").hex(),
        "repartition": names.repartition("shop", "by-city"),
        "parked": names.parked("shop", "hooks"),
        "checkpoints": names.checkpoints("shop", "orders"),
        "key of a record's checkpoints": checkpoints.record_key("orders", 42, ID).hex(),
        "key of a timer's checkpoints": checkpoints.timer_key(ID).hex(),
        "sub of a checkpoint": checkpoints.sub("resolve", "plan", 1, b"/split:2").hex(),
        "name of a checkpoint inside another": checkpoints.nested("plan", 1, "tool"),
        "sub of a dead letter with checkpoints": shown(checkpoints.LETTER_SUB),
        "replay": names.replay("shop", "orders"),
        "replayed": names.replayed("shop"),
        "manifest": names.manifest("shop"),
        "progress": names.progress("shop"),
        "controls": names.controls("shop"),
        "keys of controls": [shown(controls.key_of(record)) for record in CONTROLS.values()],
        "reports": names.reports("shop"),
        "transactional id": names.transactional_id("shop", "orders", 3),
        "transactional id of a replay": names.replay_transactional_id("shop"),
        "key of the manifest": shown(manifest.KEY),
        "key of spilled progress": shown(progress.spill_key("orders", 3, 0)),
        "key of a replayed mark": shown(letters.replayed_key("dead", 1, Copy(42, None, None, NOON, ()))),
        "headers": [stamps.STAMP, stamps.WATERMARK],
        "hashes of distinct": [fingerprint(value).hex() for value in MEMBERS],
        "origin": names.origin("orders", 3),
        "record id": names.record_id("shop", "orders", 3, 42).hex(),
        "child id": names.child_id(ID, b"/split:2").hex(),
        "row id": names.row_id("shop.n.changelog", 3, b"alice", b"n\0", b"12").hex(),
    }
