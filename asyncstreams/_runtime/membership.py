"""The worker in its group.

Every rebalance takes all partitions away, and most come straight back. So `revoked` only holds the tasks and
commits, and leaves running calls alone. `assigned` closes the tasks that moved and lets the rest carry on.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from asyncstreams._broker.protocol import Consumer, Fetched, Partition, Share
from asyncstreams._formats import membership
from asyncstreams._formats.membership import Assignment, Subscription
from asyncstreams._runtime.background import Background
from asyncstreams._runtime.commons import Commons
from asyncstreams._runtime.plain import AtLeastOnceCommitter
from asyncstreams._runtime.task import Task
from asyncstreams._runtime.tenure import Stale, Tenure
from asyncstreams._scheduling import assignor
from asyncstreams._topics.layout import Feed

log = logging.getLogger("asyncstreams")

_REVOKE_TIMEOUT = 10
_NO_GENERATION = -2  # The next one never follows on from it.
_STORM = 20  # Rebalances within a minute.


class Membership:
    consumer: Consumer
    plain: AtLeastOnceCommitter

    def __init__(self, commons: Commons, directory: Path, tables_loaded: Callable[[], Awaitable[None]]) -> None:
        self.directory = directory
        self.tables_loaded = tables_loaded
        self.tenures: dict[Partition, Tenure] = {}
        self.terms: Assignment | None = None
        self.stable = asyncio.Event()
        self.took_charge = asyncio.Event()  # Set when workers of another deploy may just have had the tasks.
        self.unstable_since: float | None = commons.loop.time()
        self.rebalances = 0
        # `offset_reset` applies to these, with the ends that they had at startup. Later ones are read from their start.
        self.unstarted: dict[Partition, int] = {}
        self.restores = asyncio.Semaphore(4)
        self._commons = commons
        self._background = Background(commons.fail)
        self._runs: dict[Partition, asyncio.Task[None]] = {}
        self._files: defaultdict[Partition, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._by_partition: dict[Partition, Tenure] = {}
        self._generation = _NO_GENERATION
        self._started = commons.environment.wall()
        self._recent: list[float] = []

    async def join(self) -> None:
        commons, layout = self._commons, self._commons.topics.layout
        partitions = layout.partitions(layout.inputs)
        begun = set()
        if commons.settings.offset_reset != "earliest":
            begun = {partition.topic for partition in await commons.broker.committed(partitions)}
        # A topic that a pattern matches may have come while no worker ran, or just before this one.
        sources = {layout.feeds[topic].input for topic in begun}
        begun |= {
            topic for topic, feed in layout.feeds.items() if feed.input in sources and topic not in feed.input.topics
        }
        self.unstarted = {partition: 0 for partition in partitions if partition.topic not in begun}
        if commons.settings.offset_reset == "latest" and self.unstarted:
            committed = commons.settings.isolation_level == "read_committed"
            self.unstarted = await commons.broker.end_offsets(list(self.unstarted), committed=committed)
        self.consumer = await commons.broker.consumer(self)
        self.plain = AtLeastOnceCommitter(commons, self.consumer, self._plain_tasks)
        self.subscribe()
        self._background.start(self._keep_polling())

    def subscribe(self) -> None:
        self.consumer.subscribe(list(self._commons.topics.layout.feeds))

    @property
    def overlooked(self) -> bool:
        """Whether the leader knew of fewer source partitions than there are, so that some have no owner."""
        layout, terms = self._commons.topics.layout, self.terms
        if terms is None or terms.standby or not self.stable.is_set():
            return False
        sources = (topic for topic in layout.inputs if layout.feeds[topic].input.kind != "repartition")
        return any(terms.counts.get(topic, 0) < layout.counts[topic] for topic in sources)

    def tasks(self) -> list[Task]:
        return [tenure.task for tenure in self.tenures.values() if tenure.task]

    def owner(self, task: Partition) -> str | None:
        owners = self.terms.owners.get(task.topic, []) if self.terms else []
        return self.terms.workers[owners[task.number]] if self.terms and task.number < len(owners) else None

    async def commit(self) -> None:
        """Commits everything that has finished, as far as the broker allows."""
        await self.plain.suspend()
        cadences = [tenure.committer.cadence for tenure in self.tenures.values() if tenure.task and tenure.committer]
        plain = [] if self.plain.broken else [self.plain.commit()]
        await asyncio.gather(*plain, *(cadence.commit_now() for cadence in cadences))

    async def close(self) -> None:
        for tenure in self.tenures.values():
            tenure.end(Stale("the worker is stopping"))
        async with AsyncExitStack() as stack:  # Each part is closed even if this is cancelled.
            if hasattr(self, "plain"):
                stack.push_async_callback(self.consumer.close)
                stack.push_async_callback(self.plain.close)
            stack.push_async_callback(self._background.stop)  # The tenures close their files as they end.
            await self._background.stop()

    def describe(self) -> bytes:
        commons, layout = self._commons, self._commons.topics.layout
        owned = [(task.topic, task.number) for task in self.tenures]
        offer = Subscription(
            membership.VERSION,
            layout.fingerprint,
            self._started,
            layout.units,
            owned,
            self._generation,
            commons.settings.advertise,
        )
        self._offered, self._gist = layout, offer.gist
        return membership.encode(offer)

    def assign(self, members: Mapping[str, bytes], partition_counts: Mapping[str, int]) -> Mapping[str, Share]:
        return assignor.assign(members, partition_counts)

    async def revoked(self) -> None:
        self.stable.clear()
        self.unstable_since = self._commons.loop.time()
        for task in self.tasks():
            task.hold("rebalance", True)
        with suppress(TimeoutError):
            async with asyncio.timeout(_REVOKE_TIMEOUT):
                await self.commit()
        if not self.plain.settled:  # Sent any later, these outputs could land after those of the next owner.
            for tenure in self.tenures.values():
                if not tenure.stage.transactional:
                    tenure.end(Stale("the broker did not take its outputs before a rebalance"))
            await self.plain.discard()

    def assigned(self, share: Share, generation: int) -> None:
        unbroken, self._generation = generation == self._generation + 1, generation
        terms = membership.decode_terms(share.data)
        if terms.answers not in ("", self._gist):  # A static member is handed the share of the process before it.
            self._generation = _NO_GENERATION
            self.subscribe()
            return
        if not terms.standby and (self.terms is None or self.terms.standby):
            self.took_charge.set()
        self.terms = terms
        wanted = self._tasks_in(share)
        self._offered.check_partitions(self._offered.counts | terms.counts)
        self._commons.topics.layout.counts |= terms.counts
        for task, tenure in list(self.tenures.items()):
            # One that is still being taken over may have read progress that another worker has since moved on.
            if list(wanted.get(task, ())) != list(tenure.feeds) or not (unbroken or tenure.task):
                self.tenures.pop(task).end(Stale("it has moved"))
                self._runs.pop(task).cancel()
        self._divide(wanted, terms)
        self.stable.set()
        self.unstable_since = None
        for tenure in self.tenures.values():
            tenure.carry_on(unbroken=unbroken)
        for task, feeds in wanted.items():
            if task not in self.tenures:
                self.tenures[task] = tenure = Tenure(self._commons, self, feeds)
                self._runs[task] = self._background.start(tenure.run(self._files[task]))
        self._by_partition = {partition: tenure for tenure in self.tenures.values() for partition in tenure.feeds}
        self.plain.resume()
        self._report(terms)

    def _tasks_in(self, share: Share) -> dict[Partition, dict[Partition, Feed]]:
        layout, given = self._offered, set(share.partitions)
        return {
            task: {
                Partition(topic, task.number): layout.feeds[topic] for topic in unit if (topic, task.number) in given
            }
            for stage in layout.units
            for unit in stage
            for task in sorted(partition for partition in given if partition.topic == unit[0])
        }

    def _divide(self, wanted: Mapping[Partition, dict[Partition, Feed]], terms: Assignment) -> None:
        commons, layout = self._commons, self._offered
        commons.buffer.divide(len(wanted))
        for stage, units in zip(layout.plan.stages, layout.units, strict=True):
            own = sum(feeds[task].stage is stage for task, feeds in wanted.items())
            commons.tasks_per_stage[stage] = (own, max(own, sum(terms.counts.get(unit[0], 0) for unit in units)))
        commons.split_limits()

    def _report(self, terms: Assignment) -> None:
        self.rebalances += 1
        now = self._commons.loop.time()
        self._recent = [*(when for when in self._recent[-_STORM:] if when > now - 60), now]
        if terms.standby:
            log.warning("Standing by: newer workers in this group have other inputs or another guarantee.")
        else:
            names = ", ".join(map(str, self.tenures)) if len(self.tenures) <= 8 else f"{len(self.tenures)} tasks"
            log.info("Assigned %s (workers in the group: %d)", names or "nothing", len(terms.workers))
        if len(self._recent) > _STORM:
            message = (
                "The group has rebalanced %d times in a minute. Do workers keep restarting, or share an instance_id?"
            )
            self._commons.warn_rarely(Membership, message, len(self._recent))

    def _plain_tasks(self) -> list[Task]:
        return [tenure.task for tenure in self.tenures.values() if tenure.task and not tenure.stage.transactional]

    async def _keep_polling(self) -> None:
        buffer = self._commons.buffer
        while True:
            news: list[Fetched] = await self.consumer.poll(max(1, min(2000, buffer.share_records // 4)))
            for fetched in news:
                if tenure := self._by_partition.get(fetched.partition):
                    tenure.receive(fetched)
            await asyncio.sleep(0)
