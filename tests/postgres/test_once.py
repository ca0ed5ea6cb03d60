import asyncio
from contextlib import suppress
from random import Random

import asyncpg
import pytest

from asyncstreams import Reject, Topology, UsageError
from asyncstreams.postgres import Database, _step, _transactions
from asyncstreams.testing import Harness
from tests.postgres.rig import ENTRIES, ONE_SERVER, enter, entries, opened, record, until
from tests.support.checkers import Broken, History, Input
from tests.support.database_checkers import AppliedOnce

pytestmark = ONE_SERVER


@pytest.fixture
async def shop(url, sql):
    await sql.execute(ENTRIES)
    return Database(url)


async def crash_after_writes(shop, sql):
    """Records finish out of order, and the crash comes between the database's commit and Kafka's."""
    random, written, crashed = Random(0), asyncio.Event(), False

    async def dawdle(id):
        await asyncio.sleep(random.uniform(0, 0.003))
        return id

    async def hold(_):
        written.set()
        if not crashed:
            await asyncio.Future()

    topology = Topology("app", resources=[shop])
    payments = topology.source("in", value=int).map(dawdle).records()
    payments.map_batch(shop.once(enter, name="enter"), size=7, wait=0.002).for_each(hold)
    inputs = [Input(id, f"k{id % 20}") for id in range(100)]
    async with Harness(topology, clock="real", partitions=2) as harness:
        for each in inputs:
            await harness.send("in", each.id, key=each.key, wait=False)
        await written.wait()
        crashed = True
        await harness.restart(crash=True)
        await harness.advance()
    History(inputs).check(AppliedOnce(await entries(sql)))


async def test_each_item_is_applied_once_through_a_crash(shop, sql):
    await crash_after_writes(shop, sql)


async def test_the_checker_catches_ids_that_are_not_kept(shop, sql, monkeypatch):
    monkeypatch.setattr(_step, "_CLAIM", _step._CLAIM.replace("DO NOTHING", "(id, name) DO UPDATE SET checksum = 0"))
    with pytest.raises(Broken, match=r"AppliedOnce: \d+ was applied 2 times"):
        await crash_after_writes(shop, sql)


async def test_bad_data_is_a_dead_letter_and_can_be_replayed(shop, sql):
    topology = Topology("app", resources=[shop], dead_letter="dead")
    topology.source("in").records().map_batch(shop.once(enter, name="enter"))
    async with Harness(topology, clock="real") as harness:
        for value in [1, -2, "three", 2**40, 5]:
            await harness.send("in", value, wait=False)
        await harness.advance()
        assert sorted(await entries(sql)) == [1, 5]
        assert [(letter.step, letter.attempts) for letter in harness.dead_letters] == [("enter", 1)] * 3
        await sql.execute("ALTER TABLE entries DROP CONSTRAINT entries_id_check")
        await harness.replay()
        await harness.advance()
    assert sorted(await entries(sql)) == [-2, 1, 5]


async def test_a_lost_connection_is_retried_with_no_retry_option(shop, sql):
    calls = []

    async def enter_and_lose(connection, ids):
        await enter(connection, ids)
        calls.append(ids)
        if len(calls) == 1:
            await connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        if len(calls) == 2:
            await sql.execute("SELECT pg_terminate_backend($1, 5000)", connection.get_server_pid())

    topology = Topology("app", resources=[shop])
    step = shop.once(enter_and_lose, name="enter")
    topology.source("in").records().map_batch(step, wait=0)
    async with Harness(topology, clock="real") as harness:
        await harness.send("in", 1)
        await until(lambda: entries(sql))
    assert (calls, await entries(sql)) == ([[1]] * 3, [1])


async def test_a_connection_that_is_always_lost_is_a_failure(shop):
    calls = []

    async def lose(connection, ids):
        calls.append(ids)
        await connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    write = shop.once(lose, name="lose")
    async with opened(shop):
        with pytest.raises(asyncpg.PostgresError):
            await write([record(0, 0)])
    assert len(calls) == 3


def test_one_function_on_two_branches_is_refused():
    write = Database("postgresql://localhost/shop").once(enter, name="enter")
    for topology in (Topology("app"), Topology("app")):
        topology.source("other").records().map_batch(write)
        transfers = topology.source("in")
        transfers.map(abs).records().map_batch(write)
        with pytest.raises(UsageError, match="two steps that one record can reach"):
            transfers.map(int).records().map_batch(write)


async def test_overlapping_batches_share_out_their_items(shop, sql):
    write, random = shop.once(enter, name="enter"), Random(0)
    records = [record(id, id) for id in range(50)]
    async with opened(shop):
        await asyncio.gather(*(write(random.choices(records, k=40)) for _ in range(4)), write(records))
    assert sorted(await entries(sql)) == list(range(50))


async def test_a_transaction_that_stands_still_is_ended_by_its_successor(shop, url, sql, monkeypatch):
    monkeypatch.setattr(_transactions, "LOCK_WAIT", 0.05)
    monkeypatch.setattr(_transactions, "SILENCE", 0.1)
    frozen, thawed, successor = asyncio.Event(), asyncio.Event(), Database(url)

    async def enter_and_freeze(connection, ids):
        await enter(connection, ids)
        frozen.set()
        await thawed.wait()

    async with opened(shop, successor):
        first = asyncio.create_task(shop.once(enter_and_freeze, name="enter")([record(1, 1)]))
        await frozen.wait()
        await successor.once(enter, name="enter")([record(1, 1), record(2, 2)])
        thawed.set()
        await first  # On another connection, where it finds its id.
    assert await entries(sql) == [1, 2]


async def test_a_worker_does_not_end_its_own_slow_transaction(shop, sql, monkeypatch, caplog):
    monkeypatch.setattr(_transactions, "LOCK_WAIT", 0.02)
    monkeypatch.setattr(_transactions, "SILENCE", 0)

    async def has_waited():
        return "has waited" in caplog.text

    async def enter_slowly(connection, ids):
        await until(has_waited)
        await enter(connection, ids)

    write = shop.once(enter_slowly, name="enter")
    async with opened(shop):
        await asyncio.gather(write([record(1, 1)]), write([record(1, 1)]))
    assert await entries(sql) == [1]


async def test_a_batch_that_is_cancelled_as_its_transaction_begins_goes_quietly(url, sql, monkeypatch, caplog):
    shop, begun, execute = Database(url), asyncio.Event(), asyncpg.Connection.execute
    await sql.execute(ENTRIES)

    async def answer_late(connection, query, *args, **options):
        answer = await execute(connection, query, *args, **options)
        if query.startswith("BEGIN") and not begun.is_set():
            begun.set()
            await asyncio.Future()
        return answer

    write = shop.once(enter, name="enter")
    async with opened(shop):
        await write([record(1, 1)])
        monkeypatch.setattr(asyncpg.Connection, "execute", answer_late)
        cancelled = asyncio.create_task(write([record(2, 2)]))
        await begun.wait()
        cancelled.cancel()
        await asyncio.wait([cancelled])
        await write([record(2, 2)])
    assert await entries(sql) == [1, 2]
    assert not [entry for entry in caplog.records if entry.levelname == "ERROR"]


async def test_batches_that_deadlock_are_repeated(url, sql):
    shop, calls, both = Database(url, server_settings={"deadlock_timeout": "20ms"}), [], asyncio.Barrier(2)
    await sql.execute("CREATE TABLE accounts AS SELECT generate_series(1, 2) AS id, 0 AS cents")

    async def credit(connection, accounts):
        calls.append(accounts)
        for account in accounts:
            await connection.execute("UPDATE accounts SET cents = cents + 1 WHERE id = $1", account)
            if len(calls) <= 2 and account == accounts[0]:
                await both.wait()

    write = shop.once(credit, name="credit")
    async with opened(shop):
        await asyncio.gather(write([record(1, 1), record(2, 2)]), write([record(3, 2), record(4, 1)]))
    assert len(calls) == 3
    assert await sql.fetchval("SELECT array_agg(cents) FROM accounts") == [2, 2]


async def swallow(connection, ids):
    with suppress(asyncpg.PostgresError):
        await enter(connection, [-1])


async def roll_back(connection, ids):
    await connection.execute("ROLLBACK")


async def return_errors(connection, ids):
    return [Reject("no")]


@pytest.mark.parametrize(
    ("function", "complaint"), [(swallow, "caught an error"), (roll_back, "ended its"), (return_errors, "raise it")]
)
async def test_a_function_cannot_lose_a_batch_in_silence(shop, sql, function, complaint):
    async with opened(shop):
        with pytest.raises(UsageError, match=complaint):
            await shop.once(function, name="enter")([record(1, 1)])
    assert await sql.fetchval("SELECT count(*) FROM asyncstreams_ids") == 0


async def test_steps_keep_their_ids_apart_by_name(shop, sql):
    async with opened(shop):
        await shop.once(enter, name="first")([record(1, 1)])
        await shop.once(enter, name="second")([record(1, 1)])
        with pytest.raises(UsageError, match="its own name"):
            await shop.once(enter, name="first")([record(1, 1)])
    assert await entries(sql) == [1, 1]


async def test_another_record_with_a_stored_id_is_rejected(shop, sql):
    write = shop.once(enter, name="enter")
    async with opened(shop):
        await write([record(1, 1, timestamp_ms=10)])
        await write([record(1, 2, timestamp_ms=10)])  # An earlier step may give another value each time.
        with pytest.raises(Reject, match="offsets have started over"):
            await write([record(1, 2, timestamp_ms=20)])
    assert await entries(sql) == [1]


async def test_ids_are_pruned_after_keep_but_not_by_a_stop(shop, url, sql):
    async def run(days_later, id):
        await sql.execute("UPDATE asyncstreams_ids SET expires = expires - make_interval(days => $1)", days_later)
        async with opened(restarted := Database(url)):
            await restarted.once(enter, name="enter")([record(id, id)])
        return await sql.fetchval("""SELECT array_agg("offset" ORDER BY "offset") FROM asyncstreams_ids""")

    async with opened(shop):
        await shop.once(enter, name="enter")([record(1, 1)])
    assert await run(6, 2) == [1, 2]
    assert await run(30, 3) == [1, 2, 3]
    assert await run(1, 4) == [3, 4]
