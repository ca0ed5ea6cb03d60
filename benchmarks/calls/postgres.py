"""`Database.once` against the same writes without it, and its sums after a kill and a freeze."""

import asyncio
import time

import asyncpg
import psutil

from benchmarks.calls.rig import Figures, Rig, row
from benchmarks.errors import Failure
from benchmarks.targets import Target
from benchmarks.workers import Workers
from tests.support.postgres import find_binaries, running_postgres

ACCOUNTS = 10_000
FLAGS = ("--session-timeout", "6")


class Ledger:
    """A server with accounts, and a source that pays a cent into each of them in turn."""

    def __init__(self, rig: Rig, payments: int) -> None:
        if (binaries := find_binaries()) is None:
            raise Failure("needs a PostgreSQL server, such as Debian's postgresql package")
        self.rig, self.payments = rig, payments
        self._url = rig.stack.enter_context(running_postgres(binaries))
        self._run = rig.stack.enter_context(asyncio.Runner()).run
        self._connection = self._run(asyncpg.connect(self._url))
        rig.stack.callback(self._connection.terminate)
        self._ask("CREATE TABLE accounts (id integer PRIMARY KEY, cents bigint NOT NULL DEFAULT 0)")
        self._ask("INSERT INTO accounts SELECT generate_series(0, $1 - 1)", ACCOUNTS)
        rig.create_topics()
        accounts = (number % ACCOUNTS for number in range(payments))
        rig.send((b"%d" % account, b'{"account":%d,"cents":1}' % account) for account in accounts)

    def start(self, once: bool) -> Workers:
        return self.rig.start("postgres_app", *FLAGS, DATABASE=self._url, ONCE=once)

    def reach(self, share: float) -> tuple[float, int]:
        """Waits until that share of the money has arrived, and gives the time and the sum."""
        self.rig.watch(lambda: self._total() >= share * self.payments, "did not apply the payments")
        return time.monotonic(), self._total()

    def wrong_accounts(self) -> int:
        return self._ask("SELECT count(*) FROM accounts WHERE cents <> $1", self.payments // ACCOUNTS)

    def cpu_seconds(self) -> float:
        """Of the workers and of the server's sessions."""
        sessions = self._ask("SELECT array_agg(pid) FROM pg_stat_activity WHERE backend_type = 'client backend'")
        own = self._connection.get_server_pid()
        processes = [psutil.Process(pid) for pid in sessions if pid != own]
        processes += [process for worker in self.rig.workers for process in worker.processes]
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def _total(self) -> int:
        return self._ask("SELECT sum(cents)::bigint FROM accounts")

    def _ask(self, query: str, *arguments: object):
        return self._run(self._connection.fetchval(query, *arguments))


def _speed(rig: Rig, once: bool) -> Figures:
    ledger = Ledger(rig, 30_000 if rig.smoke else 200_000)
    ledger.start(once)
    began, before = ledger.reach(0.05)
    cpu = ledger.cpu_seconds()
    ended, after = ledger.reach(1)
    cpu = ledger.cpu_seconds() - cpu
    if wrong := ledger.wrong_accounts():
        raise Failure(f"left {wrong} accounts with a wrong sum")
    applied = max(1, after - before)
    return {"rate": applied / (ended - began), "cpu_us": 1e6 * cpu / applied}


def _faults(rig: Rig) -> Figures:
    ledger = Ledger(rig, 100_000 if rig.smoke else 200_000)
    killed = ledger.start(once=True)
    ledger.reach(0.1)
    killed.kill()
    frozen = ledger.start(once=True)
    ledger.reach(0.4)
    frozen.processes[0].suspend()
    ledger.start(once=True)
    rig.watch(lambda: rig.committed() == ledger.payments, "did not take over from the frozen worker")
    frozen.processes[0].resume()
    rig.idle(3)
    frozen.stop()
    return {"wrong_accounts": ledger.wrong_accounts()}


ROWS = {
    "postgres-plain": lambda rig: _speed(rig, once=False),
    "postgres-once": lambda rig: _speed(rig, once=True),
    "postgres-faults": _faults,
}
TARGETS = [
    Target(
        "`Database.once`, against the same writes without it",
        "rate",
        row("postgres-once"),
        row("postgres-plain"),
        low=0.6,
    ),
    Target(
        "Wrong accounts after `kill -9` and a frozen worker", "wrong_accounts", row("postgres-faults"), high=0, unit=""
    ),
]
