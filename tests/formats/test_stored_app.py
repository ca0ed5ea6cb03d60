"""The golden app: today's code stores the same, resumes it, and refuses it when it is damaged."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from asyncstreams import AsyncStreamsError
from asyncstreams._formats import manifest, rows, stamps
from asyncstreams._state import database
from tests.formats.samples import GOLDEN, load, raw, read_progress
from tests.formats.stored_app import Day, local_files, without_attempts


@pytest.fixture
def stored():
    return load("topics.json")


@pytest.fixture
def state_dir(tmp_path):
    return shutil.copytree(GOLDEN / "state", tmp_path / "stored")


def records(topics, topic):
    return [record for log in topics[topic]["partitions"] for record in log["records"]]


def meaning(topics):
    """A dump without what follows the pace of commits: offsets in internal topics, and the number of watermarks."""
    found = {}
    for topic, stored in topics.items():
        listed = records(topics, topic)
        if topic.endswith(".manifest"):
            entries = manifest.decode(raw(listed[-1][2]))
            found[topic] = {name: (entry.shape, entry.partitions, entry.source) for name, entry in entries.items()}
        elif "compact" in stored["config"]["cleanup.policy"]:
            latest = {key: value for _, key, value, *_ in listed}
            found[topic] = {key: value for key, value in latest.items() if value is not None}
            if topic.endswith(".parked"):
                found[topic] = {key: without_attempts(rows.decode_row(raw(row))) for key, row in found[topic].items()}
        elif topic.endswith((".repartition", "dead")):
            found[topic] = [record[1:] for record in listed if record[4][-1][0] != stamps.WATERMARK]
    found["commits"] = [read_progress(log["commit"][1].encode()) for log in topics["orders"]["partitions"]]
    return found


async def afternoon(state_dir, stored):
    day = Day(state_dir, stored)
    async with day.harness:
        await day.afternoon()
    return day


def test_the_golden_app_holds_something_of_every_kind(stored):
    found = meaning(stored)
    kept = [topic for topic in stored if topic.endswith((".changelog", ".parked", ".repartition", ".replayed"))]
    assert len(kept) == 14 and all(found[topic] for topic in [*kept, "dead"])
    assert any(commit.gaps and commit.stamps for commit in found["commits"])
    assert len(found["shop.hooks.parked"]) > 20
    assert any(record[4][-1][0] == stamps.WATERMARK for record in records(stored, "shop.by-city.repartition"))


async def test_it_stores_what_the_golden_app_holds(tmp_path, stored):
    day = Day(tmp_path)
    async with day.harness:
        await day.morning()
    dump = day.dump()
    source_ids = records(dump, "shop.source-ids.manifest")  # The golden app is older than this topic.
    del dump["shop.source-ids.manifest"]
    del dump["shop.controls.manifest"]
    assert {key: value for _, key, value, *_ in source_ids}["1 orders"] == day.cluster.topic_ids()["orders"].hex()
    assert meaning(dump) == meaning(stored)
    assert local_files(tmp_path) == local_files(GOLDEN / "state")


@pytest.mark.parametrize("disk", ["kept", "wiped", "newer", "damaged"])
async def test_a_fresh_worker_resumes_the_golden_app(tmp_path, state_dir, stored, disk, caplog):
    unbroken = Day(tmp_path / "unbroken")
    async with unbroken.harness:
        await unbroken.morning()
        await unbroken.afternoon()
    for path in state_dir.rglob("*.sqlite"):
        if disk == "wiped":
            path.unlink()
        elif disk == "damaged":
            path.write_bytes(b"no database" * 1000)
        elif disk == "newer":
            with closing(sqlite3.connect(path)) as db:
                db.execute(f"PRAGMA user_version = {database.VERSION + 1}")
    caplog.set_level("INFO")

    resumed = await afternoon(state_dir, stored)

    outputs = resumed.outputs()
    assert outputs == unbroken.outputs()
    assert ("Rebuilding" in caplog.text) == (disk in ("newer", "damaged"))
    assert ("Restored" in caplog.text) == (disk != "kept")
    assert resumed.replayed == 1
    assert [value for value, _ in outputs["delivered"]["down"]] == [f"down {number}" for number in range(30)]
    assert [value for value, _ in outputs["counts"]["ann"]] == [1, 2, 3, 4, 5]
    assert [window["value"] for window, _ in outputs["sessions"]["ann"]] == [1 + 8 + 16 + 512 + 4096]
    assert [value for value, _ in outputs["notes"]["ann"]][-3:] == [
        "spent 4633 after oslo",
        "survey at 13:01:40",
        "nudge at 12:01:50",
    ]


def newer_commit(stored):
    for log in stored["orders"]["partitions"]:
        log["commit"][1] = log["commit"][1].replace(":1:", ":2:")


def damaged_commit(stored):
    for log in stored["orders"]["partitions"]:
        log["commit"][1] = log["commit"][1][:-8]


def newer_manifest(stored):
    record = records(stored, "shop.manifest")[-1]
    record[2] = record[2].replace('"version":1', '"version":2')


def newer_changelog(stored):
    for record in records(stored, "shop.spent.changelog"):
        record[2] = "\2" + record[2][1:]


def newer_stamp(stored):
    for record in records(stored, "shop.by-city.repartition"):
        record[4][-1][1] = "\2" + record[4][-1][1][1:]


def damaged_join_row(stored):
    for record in records(stored, "shop.pay.changelog"):
        record[2] = record[2] and record[2][:11]


def damaged_parked_record(stored):
    for record in records(stored, "shop.hooks.parked"):
        record[2] = record[2] and record[2][:-1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (newer_commit, r"orders\[\d\]: The commit metadata has format version 2.*reset the group's offset"),
        (damaged_commit, r"orders\[\d\]: The commit metadata is damaged.*reset the group's offset"),
        (newer_manifest, "The manifest has format version 2"),
        (newer_changelog, r"shop.spent.changelog\[\d\] at offset \d+: A changelog value has format version 2"),
        (newer_stamp, r"shop.by-city.repartition\[\d\] at offset \d+: The header .* has format version 2"),
        (damaged_join_row, "A stored record of a join is damaged"),
        (damaged_parked_record, "parked record.* is damaged"),
    ],
)
async def test_what_cannot_be_read_stops_the_app(tmp_path, stored, spoil, message):
    spoil(stored)
    with pytest.raises(AsyncStreamsError, match=message):
        await afternoon(tmp_path, stored)
