"""Queries among workers on real Kafka. Each finds its own address."""

import asyncio
from contextlib import closing

import pytest

from asyncstreams import NotLocal
from tests.observe.rig import until
from tests.queries.group import COUNTS, TOKEN, counting, pairs, until_counted, until_shared
from tests.support.checkers import History
from tests.support.outsider import Outsider
from tests.support.processes import WorkerProcess
from tests.support.tables import WholeScan
from tests.upgrade.release import install

pytestmark = pytest.mark.usefixtures("small_pages")


@pytest.fixture
def source(kafka, unique):
    with closing(Outsider(kafka)) as outsider:
        outsider.create(topic := f"{unique}-in", 4)
        outsider.send(topic, [(key.encode(), b"0") for key in COUNTS] * 2)
    return topic


@pytest.fixture
def settings(kafka, unique, tmp_path):
    return {"brokers": kafka, "group": unique, "state_dir": tmp_path}


async def test_queries_go_on_while_workers_come_and_go(source, settings):
    topology, counts = counting(source)
    settings |= {"query_token": TOKEN}
    rounds = 0

    async def keep_asking():
        nonlocal rounds
        while True:
            History().check(WholeScan("counts", COUNTS, await pairs(first.scan(counts, remote=True))))
            assert {
                key: await first.get(counts, key, remote=True) for key in list(COUNTS)[:8]
            }.items() <= COUNTS.items()
            rounds += 1
            await asyncio.sleep(0.1)

    async def another_round():
        wanted = rounds + 2
        await until(lambda: rounds >= wanted)

    async with topology.running(**settings) as first, asyncio.TaskGroup() as tasks:
        await until_shared([first])
        await until_counted([first], counts)
        asking = tasks.create_task(keep_asking())
        slow = first.scan(counts, remote=True)
        found = [await anext(slow) for _ in range(3)]
        async with topology.running(**settings) as second, topology.running(**settings) as third:
            await until_shared([first, second, third])
            found += [await anext(slow) for _ in range(40)]
            assert dict(await pairs(third.scan(counts, remote=True))) == COUNTS
            await another_round()
        History().check(WholeScan("counts", COUNTS, found + await pairs(slow)))
        await another_round()
        asking.cancel()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_a_scan_outlasts_the_loss_of_a_process(fault, source, settings, tmp_path):
    topology, counts = counting(source)
    settings |= {"query_token": TOKEN, "session_timeout": 6}
    async with topology.running(**settings) as app:
        await until_shared([app])
        await until_counted([app], counts)
        other = WorkerProcess("tests.queries.app:topology", tmp_path / "log", {"TEST_SOURCE": source}, **settings)
        try:
            await until(lambda: len(app.status().partitions) == 2)
            scans = [app.scan(counts, remote=True) for _ in range(4)]
            found = [[await anext(scan) for _ in range(15 * number + 3)] for number, scan in enumerate(scans)]
            getattr(other, fault)()
            for rows, rest in zip(found, await asyncio.gather(*map(pairs, scans)), strict=True):
                History().check(WholeScan("counts", COUNTS, rows + rest))
        finally:
            other.kill()
    assert "Answering other workers' queries" in other.log and TOKEN not in other.log


@pytest.mark.slow
@pytest.mark.parametrize("release_leads", [False, True])
async def test_a_worker_of_the_first_release_is_named(release_leads, source, settings, tmp_path):
    topology, counts = counting(source)
    environ = install().environ | {"TEST_SOURCE": source}
    started = []

    def start_release():
        started.append(WorkerProcess("tests.queries.app:topology", tmp_path / "log", environ, **settings))

    try:
        if release_leads:
            start_release()
            await until(lambda: "Assigned" in started[0].log)
        async with topology.running(**settings, query_token=TOKEN) as app:
            if not release_leads:
                await until_shared([app])
                start_release()
            await until(lambda: app.status().ready and len(app.status().partitions) == 2)
            who = "leader" if release_leads else r"The worker that has \S+"
            with pytest.raises(NotLocal, match=f"{who} runs the first release"):
                await pairs(app.scan(counts, remote=True))
            await asyncio.to_thread(started[0].stop)
            await until_shared([app])
            await until_counted([app], counts)
    finally:
        for process in started:
            process.kill()
