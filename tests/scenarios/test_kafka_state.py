"""State through crashes, odd changelogs and bad disks."""

import shutil
import zlib
from collections import defaultdict
from contextlib import closing
from random import Random

import apsw
import pytest

from asyncstreams import AsyncStreamsError, Topology
from asyncstreams._formats import names, partitioner, rows
from tests.scenarios.apps import tally
from tests.scenarios.rig import keys
from tests.support.outsider import eventually


def local_file(rig):
    (path,) = rig.state_dir.rglob("*.sqlite")
    return path


def finish_exactly(rig, more, **settings):
    rig.feed(more)
    rig.catch_up(tally(rig), **settings)
    rig.check_exact()


@pytest.mark.timeout(300)
def test_counts_are_exact_through_ten_kills_with_the_disk_kept_and_wiped(rig):
    rig.create(2)
    random = Random(0)
    for disk in random.sample(["kept", "wiped"] * 5, 10):
        before = rig.journal.stat().st_size if rig.journal.exists() else 0
        rig.feed(keys(5000, distinct=100))
        worker = rig.spawn("tally", instance_id="only", session_timeout=30, commit_interval=0.05)
        written = before + random.randrange(1, 500_000)  # Each record adds over 100 bytes.
        eventually(lambda written=written: rig.journal.exists() and rig.journal.stat().st_size > written)
        worker.kill()
        if disk == "wiped":
            shutil.rmtree(rig.state_dir)
    finish_exactly(rig, [], instance_id="only")
    counts = defaultdict(list)
    for id, _, count in rig.outputs():
        counts[id % 100].append(count)
    assert list(counts.values()) == [list(range(1, 501))] * 100


@pytest.mark.parametrize("ending", ["empty", "commit marker", "aborted batch", "open transaction"])
def test_a_restore_ends_with_committed_data_only(rig, ending):
    rig.create()
    rig.feed(keys(0 if ending == "empty" else 50))
    rig.catch_up(tally(rig))
    shutil.rmtree(rig.state_dir)
    if ending in ("aborted batch", "open transaction"):
        last_owner = rig.kafka.producer(transactional_id=names.transactional_id(rig.group, rig.source, 0))
        last_owner.init_transactions()
        last_owner.begin_transaction()
        last_owner.produce(rig.changelog, rows.encode_row((b"[1,1000]", 0, 0)), rows.encode_key(b"k0", b""))
        last_owner.flush()
        if ending == "aborted batch":
            last_owner.abort_transaction()
    finish_exactly(rig, keys(50))


def test_state_follows_the_source_partition_under_crc32(rig):
    rig.create(4)
    for _ in range(2):
        rig.feed(keys(200), partitioner="consistent_random")
        finish_exactly(rig, [])
        shutil.rmtree(rig.state_dir)
    logged = {(rows.decode_key(each.key())[0], each.partition()) for each in rig.kafka.scan(rig.changelog)}
    assert logged == {(key.encode(), zlib.crc32(key.encode()) % 4) for key in keys(20)}
    assert any(partitioner.murmur2(key) % 4 != partition for key, partition in logged)


def test_a_join_notices_crc32_and_key_by_mends_it(rig):
    rig.create(4)
    rig.kafka.create(table := f"{rig.group}-table", 4)
    rig.kafka.send(table, [(key, "0") for key in keys(200, distinct=200)])
    rig.feed(keys(200, distinct=200), partitioner="consistent_random")

    def joining(group, prepare):
        topology = Topology(group)
        stream = prepare(topology.source(rig.source, value=int))
        stream.join(topology.table(table, value=int, name="table")).map(lambda pair: pair[:1]).sink(rig.sink)
        return topology

    with pytest.raises(AsyncStreamsError, match=r"is partitioned by .* Put key_by on the stream"):
        rig.catch_up(joining(f"{rig.group}-naive", lambda stream: stream))
    rig.sink += "-mended"
    rig.catch_up(joining(rig.group, lambda stream: stream.key_by(lambda id: f"k{id}", name="again", key=str)))
    rig.check_exact()


@pytest.mark.parametrize("what", ["directory", "file"])
def test_read_only_state_is_named(rig, what):
    rig.create()
    finish_exactly(rig, keys(20))
    for path in [local_file(rig)] if what == "file" else [rig.state_dir, *rig.state_dir.rglob("*")]:
        path.chmod(0o555)
    rig.feed(keys(20))
    worker = rig.spawn("tally_without_privileges")
    assert rig.exit_status(worker) == 1
    assert str(rig.state_dir) in worker.log and "writable" in worker.log and "Traceback" not in worker.log
    for path in rig.state_dir, *rig.state_dir.rglob("*"):
        path.chmod(0o755)
    finish_exactly(rig, [])


def test_a_full_disk_is_named_and_loses_nothing(rig):
    rig.create()
    rig.feed(keys(4000, distinct=4000))
    worker = rig.spawn("tally_on_a_full_disk")
    assert rig.exit_status(worker) == 1
    assert str(rig.state_dir) in worker.log and "has room" in worker.log and "Traceback" not in worker.log
    rig.journal = "/dev/null"
    finish_exactly(rig, keys(100))


def test_the_soft_limit_on_open_files_is_raised_and_the_hard_one_named(rig):
    rig.create(16)
    rig.feed(keys(100, distinct=100))
    cramped = rig.spawn("tally_with_few_descriptors", {"TEST_HARD_LIMIT": "48"})
    assert rig.exit_status(cramped) == 1
    assert "ulimit -Hn" in cramped.log and "has room" not in cramped.log and "Traceback" not in cramped.log
    assert rig.spawn("tally_with_few_descriptors", {"TEST_HARD_LIMIT": "1024"}, until_caught_up=True).wait() == 0
    rig.check_exact()


@pytest.mark.parametrize("damage", ["header", "middle", "cut short", "emptied"])
def test_a_damaged_file_is_rebuilt_from_the_changelog(rig, damage):
    rig.create()
    finish_exactly(rig, keys(1500, distinct=1500))
    data = local_file(rig).read_bytes()
    assert len(data) > 40_000
    damaged = {
        "header": b"\xff" * 100 + data[100:],
        "middle": data[:28_672] + b"\xff" * 4096 + data[32_768:],
        "cut short": data[:24_576],
        "emptied": b"",
    }
    local_file(rig).write_bytes(damaged[damage])
    finish_exactly(rig, keys(1500, distinct=1500))


def test_workers_that_share_a_state_directory_keep_apart(rig):
    rig.create(2)
    rig.feed(keys(100))
    first = rig.spawn("tally")
    rig.await_end()
    rig.start(tally(rig))
    rig.await_members(2)
    rig.feed(keys(100))
    rig.await_end()
    assert first.stop() == 0
    rig.feed(keys(100))
    rig.check_exact()
    assert len({path.parent for path in rig.state_dir.rglob("*.sqlite")}) == 2


def test_a_file_that_another_program_holds_is_named(rig):
    rig.create()
    finish_exactly(rig, keys(20))
    rig.feed(keys(20))
    with closing(apsw.Connection(str(local_file(rig)))) as other:
        other.execute("BEGIN EXCLUSIVE")
        message = rig.start(tally(rig)).failure()
    assert str(local_file(rig)) in message and "locked" in message
    finish_exactly(rig, [])


def test_state_that_an_earlier_life_of_the_app_left_is_not_trusted(rig):
    rig.create()
    finish_exactly(rig, keys(20))
    for topic in rig.changelog, rig.sink:
        rig.kafka.delete(topic)
    rig.catch_up(tally(rig), state_dir=rig.directory / "elsewhere")
    rig.feed([f"other {number}" for number in range(100)])  # Now the old file's position is inside the new changelog.
    rig.catch_up(tally(rig), state_dir=rig.directory / "elsewhere")
    rig.feed(keys(20))
    rig.catch_up(tally(rig))
    assert eventually(lambda: len(found := rig.outputs()) == 120 and {count for *_, count in found}) == {1}
