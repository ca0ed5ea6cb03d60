import json
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from asyncstreams.testing import Harness
from tests.postgres.rig import ONE_SERVER

pytestmark = ONE_SERVER

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "ledger.py"


@pytest.fixture
async def ledger(url, sql, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", url)
    example = runpy.run_path(str(EXAMPLE))
    await sql.execute(example["SCHEMA"])
    return example["topology"]


async def balances(sql):
    return dict(await sql.fetch("SELECT * FROM accounts"))


async def test_the_books_balance(ledger, sql):
    random, expected = Random(0), Counter()
    async with Harness(ledger, clock="real", partitions=3) as harness:
        for cents in range(200):
            payer, payee = (f"a{number}" for number in random.sample(range(50), 2))
            await harness.send("transfers", {"payer": payer, "payee": payee, "cents": cents}, key=payer, wait=False)
            expected.update({payer: -cents, payee: cents})
        for key, customer in [("a1", {"name": "Ada"}), ("a2", {"name": "Bo"}), ("a2", None)]:
            await harness.send("customers", customer, key=key, wait=False)
        await harness.restart(crash=True)
        [letter] = harness.dead_letters
    assert (letter.step, json.loads(letter.record.value)["cents"]) == ("book", 0)
    assert await balances(sql) == expected
    assert [tuple(row) for row in await sql.fetch("SELECT * FROM customers")] == [("a1", "Ada", None)]


@pytest.mark.slow
async def test_a_file_is_applied_once_and_another_is_not_lost_in_silence(ledger, sql, tmp_path):
    def run(cents):
        path = tmp_path / "transfers.jsonl"
        path.write_text(json.dumps({"payer": "a", "payee": "b", "cents": cents}) + "\n")
        command = [sys.executable, "-m", "asyncstreams", "run", f"{EXAMPLE}:topology", "--input", f"transfers={path}"]
        ended = subprocess.run(command, cwd=EXAMPLE.parents[2], capture_output=True, text=True, timeout=20)
        return ended.stdout + ended.stderr

    for _ in range(2):
        run(5)
        assert await balances(sql) == {"a": -5, "b": 5}
    assert "offsets have started over" in run(7)
