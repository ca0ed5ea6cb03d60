"""Local files that are damaged, deleted, old or short of what SQLite allows."""

import os
import shutil
import sqlite3
from contextlib import closing
from random import Random

import apsw
import pytest

from asyncstreams import NotLocal, Store, Topology
from asyncstreams._formats.rows import EVENT, NO_CLOCK
from asyncstreams._state import database
from asyncstreams._state.directory import StateDirectory
from asyncstreams._state.sqlite import Bookmark, Corrupt, SqliteStore
from asyncstreams.testing import Harness
from tests.formats.samples import GOLDEN
from tests.runtime.fleet import until

SLOT = b"s\0"
POSITIONS = {"t": Bookmark("token", 7, 1)}


@pytest.fixture
def disk(tmp_path):
    with closing(SqliteStore(tmp_path / "state.sqlite")) as disk:
        disk.open()
        yield disk


def flip(path, at, bit=0):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1 << bit]))


def numbered(count, clock=NO_CLOCK):
    return {(b"key %d" % n, SLOT): (b"value %d" % n, clock, n if clock else 0) for n in range(count)}


def everything(disk, changes):
    return sorted(disk.load([key for key, _ in changes])), disk.dues(EVENT, (0, b""), len(changes))


def test_no_flipped_bit_changes_what_is_read(disk):
    changes = numbered(200, EVENT) | {(b"long", SLOT): (Random(0).randbytes(13_000), NO_CLOCK, 0)}
    disk.write(changes, POSITIONS)
    expected = everything(disk, changes)
    disk.close()
    sound, random, found = disk.path.read_bytes(), Random(1), 0
    header = [(at, bit) for at in range(16, 24) for bit in range(8)] + [(63, 0), (63, 1)]  # Layout and version.
    for at, bit in header + [(at, random.randrange(8)) for at in range(0, len(sound), 199)]:
        disk.path.write_bytes(sound)
        flip(disk.path, at, bit)
        try:
            assert (disk.open(), everything(disk, changes)) == (POSITIONS, expected), (at, bit)
        except Corrupt:
            found += 1
        disk.remove()
    assert found > len(sound) // 199


def test_a_flipped_bit_in_the_wal_of_a_killed_worker_takes_it_back_to_an_earlier_commit(disk, tmp_path):
    for position in range(3):
        disk.write({(b"key", SLOT): (b"value %d" % position, NO_CLOCK, 0)}, {"t": Bookmark("token", position, 1)})
    left = shutil.copy(disk.path, tmp_path / "left.sqlite")
    wal = shutil.copy(f"{disk.path}-wal", tmp_path / "left.sqlite-wal")
    flip(wal, wal.read_bytes().index(b"value 2"))
    with closing(SqliteStore(left)) as reopened:
        assert reopened.open()["t"].position == 1
        assert reopened.load([b"key"]) == [(b"key", SLOT, (b"value 1", NO_CLOCK, 0))]


def test_damage_is_told_to_every_later_caller(disk):
    disk.write(numbered(10), POSITIONS)
    disk.close()
    flip(disk.path, disk.path.read_bytes().index(b"value 3"))
    disk.open()
    for use in (lambda: disk.load([b"key 3"]), lambda: disk.write(numbered(1), {}), disk.is_empty):
        with pytest.raises(Corrupt, match="fails its checksum"):
            use()


@pytest.mark.parametrize("ending", ["stopped", "killed"])
def test_a_file_of_the_first_release_gets_checksums_and_keeps_its_rows(tmp_path, ending):
    old = shutil.copy(GOLDEN / "state/shop/0/hooks-0.sqlite", tmp_path / "old.sqlite")
    path = tmp_path / "state.sqlite"
    with closing(sqlite3.connect(old, isolation_level=None)) as release:
        release.execute("INSERT INTO rows VALUES (x'00', x'00', ?, 0, 0)", [b"the last write" * 100_000])
        rows = release.execute("SELECT * FROM rows ORDER BY key, slot").fetchall()
        positions = {topic: Bookmark(*rest) for topic, *rest in release.execute("SELECT * FROM changelogs")}
        if ending == "killed":
            shutil.copy(f"{old}-wal", f"{path}-wal")
        else:
            release.execute("PRAGMA wal_checkpoint")
        shutil.copy(old, path)
    with closing(SqliteStore(path)) as disk:
        for _ in range(2):
            assert disk.open() == positions
            assert sorted((key, slot, *row) for key, slot, row in disk.pick([row[:2] for row in rows])) == rows
            disk.close()
        assert sorted(os.listdir(tmp_path)) == ["old.sqlite", "state.sqlite"]
        with closing(sqlite3.connect(path)) as release:  # Any other version makes it rebuild the file.
            assert release.execute("PRAGMA user_version").fetchone() == (2,)
        flip(path, path.read_bytes().rindex(b"the last write"))
        disk.open()
        with pytest.raises(Corrupt):
            disk.load([b"\0"])


@pytest.mark.parametrize("clock", [NO_CLOCK, EVENT], ids=["rows alike", "rows unlike"])
@pytest.mark.parametrize("variables", [12, 999])
def test_statements_keep_to_the_limit_on_variables(tmp_path, monkeypatch, clock, variables):
    monkeypatch.setattr(apsw, "connection_hooks", [lambda db: db.limit(apsw.SQLITE_LIMIT_VARIABLE_NUMBER, variables)])
    changes = numbered(2500, clock)
    expected = sorted((*place, row) for place, row in changes.items())
    with closing(SqliteStore(tmp_path / "state.sqlite")) as disk:
        disk.open()
        disk.write(changes, POSITIONS)
        assert sorted(disk.load_within([key for key, _ in changes], 1 << 30)[1]) == expected
        assert sorted(disk.pick(list(changes))) == expected
        disk.write(dict.fromkeys(changes), POSITIONS)
        assert disk.is_empty()


def test_a_deleted_folder_is_claimed_again_and_never_shared(tmp_path):
    root = tmp_path / "state"
    first, second = StateDirectory(root), StateDirectory(root)
    assert first.path == root / "0"
    shutil.rmtree(root)
    assert (second.path, first.path) == (root / "0", root / "1")
    shutil.rmtree(root)
    assert (first.path, second.path) == (root / "0", root / "1")
    first.release()
    second.release()


BALANCES = Store("balances", int)


def bank(state_dir):
    def deposit(record, ctx):
        ctx.state(BALANCES).set(balance := ctx.state(BALANCES).get(0) + record.value)
        ctx.emit(balance)

    topology = Topology("bank", dead_letter="dead")
    topology.source("in", value=int).process(deposit, stores=[BALANCES]).sink("out")
    return Harness(topology, state_dir=state_dir)


async def spoil_the_balance(harness, state_dir, text=b"1000000", bit=0):
    await harness.send("in", 1_000_000, key="ada")
    await harness.restart()  # Which empties the WAL into the file.
    (path,) = state_dir.rglob("*.sqlite")
    flip(path, path.read_bytes().index(text), bit)
    await harness.restart()


@pytest.mark.parametrize(
    ("text", "bit"), [(b"1000000", 1), (b"1000000", 6), (b"ada", 0)], ids=["another number", "no number", "another key"]
)
async def test_a_flipped_bit_reaches_neither_the_changelog_nor_the_dead_letters(tmp_path, caplog, text, bit):
    async with bank(tmp_path) as harness:
        await spoil_the_balance(harness, tmp_path, text, bit)
        await harness.send("in", 1, key="ada")
        await harness.advance(5)
        shutil.rmtree(tmp_path / "bank")
        await harness.restart()
        await harness.send("in", 1, key="ada")
        assert [record.value for record in harness.read("out")] == [1_000_000, 1_000_001, 1_000_002]
        assert harness.dead_letters == []
    assert "fails its checksum" in caplog.text


async def test_a_lookup_that_finds_damage_has_the_file_rebuilt(tmp_path):
    async with bank(tmp_path) as harness:
        for number in range(600):  # So that the key is not on the page that a takeover reads.
            await harness.send("in", 1, key=f"a{number:03}", wait=False)
        await spoil_the_balance(harness, tmp_path)
        with pytest.raises(NotLocal, match="being rebuilt"):
            await harness.get(BALANCES, "ada")
        await harness.advance(5)
        assert await harness.get(BALANCES, "ada") == 1_000_000


@pytest.mark.parametrize("found_by", ["join", "get", "update"])
async def test_a_damaged_global_table_is_read_again(tmp_path, caplog, monkeypatch, found_by):
    monkeypatch.setattr(database, "_WAL_PAGES", 1)
    topology = Topology("shop", cache_bytes=100_000, dead_letter="dead")
    pages = topology.global_table("pages", value=str)
    topology.source("in", value=int).left_join(pages).map(lambda pair: pair[1]).sink("out")
    async with Harness(topology, state_dir=tmp_path) as harness:
        await harness.send("pages", "an old text", key="a")
        await harness.send("pages", "the right text", key="a")
        for prefix, count, size in [("b", 20, 900), ("c", 3, 600_000), ("d", 1, 1)]:  # Push it out of both caches.
            for number in range(count):
                await harness.send("pages", "." * size, key=f"{prefix}{number}", wait=False)
            await harness.advance()
        (path,) = tmp_path.rglob("*.sqlite")
        flip(path, path.read_bytes().index(b"the right text"))
        if found_by == "get":
            assert await harness.get(pages, "a") == "the right text"
        elif found_by == "update":
            await harness.send("pages", "a neighbour", key="a!")
        await harness.send("in", 1, key="a")
        assert [record.value for record in harness.read("out", str)] == ["the right text"]
    assert caplog.text.count("Reading the global table pages again") == 1


async def test_tasks_start_after_the_state_directory_was_deleted(fleet):
    fleet.cluster.create_topic("in", 2)
    topology = Topology("app")
    topology.source("in", value=int).count(name="counts").changes().sink("out")
    first, second = fleet.start(topology), fleet.start(topology)
    fleet.send(*"abcdef")
    await until(lambda: len(first.tasks) == len(second.tasks) == 1 and len(fleet.read()) == 6)
    shutil.rmtree(first.settings.state_dir)
    await second.crash()
    fleet.send(*"abcdef")
    await until(lambda: len(fleet.read()) == 12)
    assert sorted(fleet.read()) == [1] * 6 + [2] * 6
