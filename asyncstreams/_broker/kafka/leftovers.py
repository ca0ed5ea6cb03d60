"""Deals with transactions that the coordinator has ended and a partition still holds open.

Kafka 4.4 takes a partition with no leader for a deleted one, and sends it no marker. A marker names only a producer id,
which outlives fencing. So the id's next marker there ends the leftover too, whichever way that had gone: it would show
aborted records, or drop committed ones. A new holder of the id therefore looks for leftovers before it writes.

A leftover is ended only if it is known to have been committed. That the last transaction was aborted proves nothing,
since the leftover may be of the one before.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Coroutine
from functools import partial
from typing import Any

import anyio

from asyncstreams._api.errors import BrokerError
from asyncstreams._broker.holdups import Holdups
from asyncstreams._broker.kafka.admin import Admin
from asyncstreams._broker.kafka.calls import Backoff, call
from asyncstreams._broker.kafka.describing import Open
from asyncstreams._broker.kafka.transactions import Transactions
from asyncstreams._broker.protocol import Fenced, Partition

log = logging.getLogger("asyncstreams.kafka")

_ON_ITS_WAY = 0.5  # Seconds for which a marker may be written and not yet applied.


class Leftovers:
    def __init__(self, transactions: Transactions, admin: Admin, holdups: Holdups) -> None:
        self._transactions = transactions
        self._admin = admin
        self._holdups = holdups
        self._mended = False

    async def settle(self, reads: Collection[Partition], writes: Collection[Partition]) -> None:
        transactions = self._transactions
        if not transactions.epoch:  # The producer id is new.
            return
        backoff = Backoff()
        since = None
        while True:
            held, found = await asyncio.gather(self._admin.unsettled(reads), self._find(writes))
            if not held and not found:
                return
            since = since or time.monotonic()
            if time.monotonic() - since > _ON_ITS_WAY:
                if self._were_committed(found) and not self._mended:
                    await self._commit(held, sorted(found))
                    backoff, since = Backoff(), None
                else:
                    self._holdups.note("transaction", transactions.id, self._explain(held, found))
            await backoff.wait()

    async def _find(self, writes: Collection[Partition]) -> dict[Partition, Open]:
        """A transaction of a later epoch is a successor's, and the first write will find this producer fenced."""
        producer, epoch = self._transactions.producer, self._transactions.epoch
        found = await self._admin.open_transactions(writes, producer)
        return {partition: each for partition, each in found.items() if each.epoch < epoch}

    def _were_committed(self, found: dict[Partition, Open]) -> bool:
        """Offsets show no epoch. But the last holder saw them settled before it began, so they are its own."""
        last = self._transactions.epoch - 1
        return self._transactions.follows_a_commit and all(each.epoch == last for each in found.values())

    async def _commit(self, held: list[Partition], partitions: list[Partition]) -> None:
        """Commits an empty transaction over them. If that were aborted, they would be too, so it is seen through."""
        transactions, admin = self._transactions, self._admin
        self._mended = True
        places = ", ".join([*map(str, partitions), *(f"the offsets of {partition}" for partition in held)])
        log.warning("Kafka has lost the commit of %s in %s. Committing it again.", transactions.id, places)
        steps: list[Callable[[], Coroutine[Any, Any, None]]]
        steps = [partial(transactions.add_partitions, partitions)] if partitions else []
        steps += [partial(transactions.add_group, admin.group)] if held else []
        with anyio.CancelScope(shield=True):
            for step in (*steps, transactions.commit):
                try:
                    await call(step(), f"commit for {transactions.id}", admin.deadline, topic_acl="Write")
                except BrokerError as error:
                    if isinstance(error, Fenced) and step is steps[0]:
                        raise
                    raise BrokerError(
                        f"Committed records of {transactions.id} may be lost in {places}: Kafka had lost their commit, "
                        f"and the attempt to repeat it failed. {error}"
                    ) from error

    def _explain(self, held: list[Partition], found: dict[Partition, Open]) -> str:
        name, producer = self._transactions.id, self._transactions.producer
        if not found:
            return (
                f"A transaction still holds the offsets of {held[0]}, though {name} (producer {producer}) is fenced. "
                "If this outlasts the transaction timeout, Kafka has lost the end of that transaction."
            )
        partition, (epoch, offset) = min(found.items())
        return (
            f"Kafka has lost the end of a transaction of {name} (producer {producer}, epoch {epoch}). It is open in "
            f"{partition} from offset {offset}. The task waits, since its next commit would commit those records too."
        )
