"""Real workers on real Kafka, which are killed and frozen in the middle of their transactions."""

import asyncio
from contextlib import ExitStack, closing

import pytest

from tests.postgres.rig import ENTRIES, ONE_SERVER, entries
from tests.support.checkers import History, Input
from tests.support.database_checkers import AppliedOnce, NewestRows
from tests.support.outsider import Outsider, eventually
from tests.support.processes import WorkerProcess

pytestmark = ONE_SERVER


@pytest.mark.parametrize("guarantee", ["at_least_once", pytest.param("exactly_once", marks=pytest.mark.slow)])
async def test_through_a_kill_and_a_worker_that_wakes(kafka, url, sql, unique, tmp_path, guarantee):
    await sql.execute(f"{ENTRIES}; CREATE TABLE rows (key text PRIMARY KEY, last integer)")
    inputs, source = [Input(id, f"k{id % 41}") for id in range(600)], f"{unique}-in"

    def spawn(stop_at):
        environ = {"GROUP": unique, "DATABASE_URL": url, "STOP_AT": stop_at}
        settings = {"brokers": kafka, "guarantee": guarantee, "session_timeout": 2, "commit_interval": 0.5}
        home = tmp_path / str(stop_at)
        worker = WorkerProcess("tests.postgres.app:topology", f"{home}.log", environ, state_dir=home, **settings)
        stack.callback(lambda: print(worker.log))
        stack.callback(worker.kill)
        return worker

    with closing(Outsider(kafka)) as outsider, ExitStack() as stack:
        outsider.create(source, 2)
        outsider.send(source, [(each.key, str(each.id)) for each in inputs])
        killed = spawn(stop_at=150)
        eventually(killed.is_frozen)
        killed.kill()
        frozen = spawn(stop_at=350)
        eventually(frozen.is_frozen)
        successor = spawn(stop_at=-1)
        eventually(lambda: outsider.has_finished(unique, source))
        assert "Ended PostgreSQL session" in successor.log
        frozen.thaw()
        await asyncio.to_thread(eventually, lambda: len(outsider.assignments(unique)) == 2)
        assert frozen.stop() == 0

    rows = dict(await sql.fetch("SELECT * FROM rows"))
    History(inputs).check(AppliedOnce(await entries(sql)), NewestRows(rows, tombstones=range(0, 600, 5)))
