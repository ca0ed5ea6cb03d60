"""Runs a batch in a transaction, and deals with whatever stands in its way.

Each transaction holds a shared advisory lock that is named after its step. That serves twice:

- Batches that lock rows in different orders deadlock, and would again if they were just repeated. So after a deadlock
  they take the lock exclusively for a while, and run one at a time.
- A worker that freezes in a transaction keeps its locks, and its successor needs the very same ones. The lock tells the
  successor which sessions it may end. `idle_in_transaction_session_timeout` would not do: a session that stops between
  two messages of one statement counts as active.

A second lock says whose transaction it is. A frozen worker's batches queue behind each other, and only the first looks
silent, so they are all ended together. A worker never ends its own.

Nothing here outlasts a transaction, so a pooler may hand the session on.
"""

import asyncio
import logging
import math
import random
import secrets
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import asyncpg

from asyncstreams import Reject, UsageError

log = logging.getLogger("asyncstreams.postgres")

_STEP_LOCKS = 0x61737472  # "astr"
_WRITER_LOCKS = _STEP_LOCKS + 1

# Seconds.
LOCK_WAIT = 5.0  # After so long behind a lock, a batch looks for a frozen worker.
SILENCE = 10.0  # A transaction whose client has said nothing for so long is taken to be frozen.
GOODBYE = 5.0  # For a rollback or a close, after which the connection is cut.
_TAKING_TURNS = 60.0

_MOST_COLLISIONS = 20
# Cardinality, data, constraints, a view's check option, a value that is too large, and PL/pgSQL's RAISE.
_BAD_DATA = ("21", "22", "23", "44", "54000", "P0001")

_BEGIN = """
SELECT set_config('lock_timeout', '{milliseconds}', true) WHERE current_setting('lock_timeout') = '0';
SELECT pg_advisory_xact_lock_shared({writer_locks}, {writer});
SELECT pg_advisory_xact_lock{shared}({step_locks}, {lock})
"""
_END_FROZEN = f"""
WITH sessions AS (
    SELECT pid, writer.objid AS writer, step.objid AS step,
        wait_event_type = 'Client' AND state_change < now() - make_interval(secs => $3) AS silent
    FROM pg_stat_activity JOIN pg_locks writer USING (pid) JOIN pg_locks step USING (pid)
    WHERE usename = session_user AND datname = current_database()
        AND (writer.locktype, writer.classid, writer.objsubid) = ('advisory', {_WRITER_LOCKS}, 2)
        AND (step.locktype, step.classid, step.objsubid) = ('advisory', {_STEP_LOCKS}, 2)
)
SELECT pid, pg_terminate_backend(pid) FROM sessions
WHERE step = $1 AND writer IN (SELECT writer FROM sessions WHERE step = $1 AND writer <> $2 AND silent)
"""

Work = Callable[[asyncpg.Connection], Awaitable[None]]


@asynccontextmanager
async def connected(pool: asyncpg.Pool) -> AsyncIterator[asyncpg.Connection]:
    """Trouble in giving a connection back neither hides the block's outcome nor takes for ever."""
    connection = await pool.acquire()
    try:
        yield connection
    finally:
        with suppress(Exception):
            await pool.release(connection, timeout=GOODBYE)


def is_lost(connection: asyncpg.Connection) -> bool:
    try:
        return bool(connection.is_closed())
    except asyncpg.InterfaceError:  # The pool has taken it back.
        return True


class Transactions:
    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = zlib.crc32(name.encode()) >> 1
        self._writer = secrets.randbits(31)  # A program may have seeded `random`.
        self._turns_until = -math.inf

    async def run(self, connection: asyncpg.Connection, work: Work) -> None:
        """Returns once `work` is committed. It may be called several times."""
        now = asyncio.get_running_loop().time
        collisions = 0
        while True:
            began = now()
            try:
                return await self._attempt(connection, work, alone=began < self._turns_until)
            except (asyncpg.DeadlockDetectedError, asyncpg.SerializationError) as error:
                collisions += 1
                if collisions == _MOST_COLLISIONS:
                    raise
                if now() >= self._turns_until:
                    log.warning("Batches of %s collide (%s), and take turns for a minute.", self._name, error.message)
                self._turns_until = now() + _TAKING_TURNS
                await asyncio.sleep(random.uniform(0, 0.02 * collisions))
            except asyncpg.LockNotAvailableError:
                await self._end_frozen(connection)
                if now() - began < 0.9 * LOCK_WAIT:  # The program's own NOWAIT or lock_timeout.
                    raise
                log.warning("A batch of %s has waited %.0f s for a lock, and starts again.", self._name, now() - began)
            except Exception as error:
                if _is_bad_data(error):
                    raise Reject(f"{type(error).__name__}: {error}") from error
                raise

    async def _attempt(self, connection: asyncpg.Connection, work: Work, alone: bool) -> None:
        begin = _BEGIN.format(
            milliseconds=round(1000 * LOCK_WAIT),
            shared="" if alone else "_shared",
            writer_locks=_WRITER_LOCKS,
            writer=self._writer,
            step_locks=_STEP_LOCKS,
            lock=self._lock,
        )
        transaction = connection.transaction()
        try:
            await transaction.start()
            await connection.execute(begin)
            await work(connection)
        except BaseException:
            await _roll_back(connection, transaction)
            raise
        await transaction.commit()

    async def _end_frozen(self, connection: asyncpg.Connection) -> None:
        try:
            ended = await connection.fetch(_END_FROZEN, self._lock, self._writer, SILENCE)
        except asyncpg.InsufficientPrivilegeError as error:
            log.warning("%s may not end the transactions of frozen workers: %s", self._name, error)
            return
        for pid, _ in ended:
            log.warning("Ended PostgreSQL session %d, whose worker was silent in a transaction of %s.", pid, self._name)


async def require_intact(connection: asyncpg.Connection, name: str) -> None:
    """PostgreSQL answers the COMMIT of a failed transaction with a rollback, and no error."""
    try:
        await connection.execute("SELECT")
    except asyncpg.InFailedSQLTransactionError:
        raise UsageError(
            f"The function of {name} caught an error of PostgreSQL, which had already undone the whole transaction. "
            "Let the error pass, or put the statement in `async with connection.transaction():`."
        ) from None
    if not connection.is_in_transaction():
        raise UsageError(f"The function of {name} ended its transaction. Leave COMMIT and ROLLBACK to once.")


async def _roll_back(connection: asyncpg.Connection, transaction: asyncpg.transaction.Transaction) -> None:
    try:
        async with asyncio.timeout(GOODBYE):
            await transaction.rollback()
    except Exception:
        with suppress(asyncpg.InterfaceError):  # The pool has taken back a connection that was lost.
            connection.terminate()


def _is_bad_data(error: Exception) -> bool:
    if isinstance(error, asyncpg.PostgresError):
        return str(error.sqlstate).startswith(_BAD_DATA)
    return isinstance(error, asyncpg.InterfaceError) and isinstance(error, ValueError)  # It could not be encoded.
