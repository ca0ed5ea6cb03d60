"""Offsets and commits, read for all the tasks that ask at about the same time. One task's error is not another's."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial
from typing import Any, TypeVar

from aiokafka import errors

from asyncstreams._broker.kafka import codes
from asyncstreams._broker.kafka.coalesce import Coalescer
from asyncstreams._broker.kafka.commits import FetchCommits
from asyncstreams._broker.kafka.describing import DescribeProducers, Open
from asyncstreams._broker.kafka.link import Link
from asyncstreams._broker.kafka.wire import ListOffsets
from asyncstreams._broker.protocol import Committed, Partition

T = TypeVar("T")


class _Unsettled(errors.KafkaError):  # type: ignore[misc]
    pass


class Lookups:
    def __init__(self, link: Link, group: str, coordinator: Callable[[], Awaitable[int]]) -> None:
        self._link = link
        self._group = group
        self._coordinator = coordinator
        tasks = link.session.tasks
        kinds = [(ListOffsets.EARLIEST, False), (ListOffsets.LATEST, False), (ListOffsets.LATEST, True)]
        self._offsets = {kind: Coalescer(partial(self._list_offsets, *kind), tasks) for kind in kinds}
        self._commits = {settled: Coalescer(partial(self._fetch_commits, settled), tasks) for settled in (False, True)}
        self._producers = Coalescer(self._describe_producers, tasks)

    async def offsets(self, partitions: Collection[Partition], which: int, committed: bool) -> dict[Partition, int]:
        return _pick(partitions, await self._offsets[which, committed].ask(partitions))

    async def offsets_at(self, partitions: Collection[Partition], timestamp: int) -> dict[Partition, int]:
        """Gives -1 where no committed record is that late."""
        return _pick(partitions, await self._list_offsets(timestamp, True, set(partitions)))

    async def commits(self, partitions: Collection[Partition], settled: bool) -> dict[Partition, Committed]:
        found = await self._commits[settled].ask(partitions)
        if any(partition not in found for partition in partitions):
            raise errors.GroupLoadInProgressError
        return {partition: commit for partition, commit in _pick(partitions, found).items() if commit.offset >= 0}

    async def unsettled(self, partitions: Collection[Partition]) -> list[Partition]:
        found = await self._commits[True].ask(partitions)
        return [partition for partition in partitions if isinstance(found.get(partition), _Unsettled)]

    async def open_transactions(self, partitions: Collection[Partition], producer: int) -> dict[Partition, Open]:
        found = _pick(partitions, await self._producers.ask(partitions))
        return {partition: each[producer] for partition, each in found.items() if producer in each}

    async def _describe_producers(self, partitions: set[Partition]) -> dict[Partition, dict[int, Open] | Exception]:
        cluster = self._link.cluster
        await cluster.confirm({partition.topic for partition in partitions})
        found: dict[Partition, dict[int, Open] | Exception] = {partition: {} for partition in partitions}
        wanted: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for partition in partitions:
            try:
                wanted[cluster.leadership(*partition).leader][partition.topic].append(partition.number)
            except errors.BrokerResponseError as error:
                if error.errno not in (codes.UNKNOWN_TOPIC, codes.TOPIC_DENIED):
                    found[partition] = error
        for answers in await asyncio.gather(*(self._ask_for_producers(*each) for each in wanted.items())):
            found |= answers
        return found

    async def _ask_for_producers(self, leader: int, topics: dict[str, list[int]]) -> dict[Partition, Any]:
        try:
            response = await self._link.send(leader, DescribeProducers(topics))
        except errors.IncompatibleBrokerVersion:
            return {}
        except errors.KafkaError as error:
            return {Partition(topic, number): error for topic, numbers in topics.items() for number in numbers}
        return {
            Partition(*at): _error(code, Partition(*at)) if code else found
            for at, code, found in response.partitions
            if not code or codes.sort(code) is not codes.Sort.LASTING
        }

    async def _list_offsets(
        self, which: int, committed: bool, partitions: set[Partition]
    ) -> dict[Partition, int | Exception]:
        cluster = self._link.cluster
        await cluster.confirm({partition.topic for partition in partitions})
        found: dict[Partition, int | Exception] = {}
        wanted: dict[int, dict[str, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
        for partition in partitions:
            try:
                leader, epoch, _, _ = cluster.leadership(*partition)
                wanted[leader][partition.topic].append((partition.number, epoch))
            except errors.KafkaError as error:
                found[partition] = error
        asking = [self._ask_leader(leader, which, committed, topics) for leader, topics in wanted.items()]
        for answers in await asyncio.gather(*asking):
            found |= answers
        return found

    async def _ask_leader(
        self, leader: int, which: int, committed: bool, topics: dict[str, list[tuple[int, int]]]
    ) -> dict[Partition, Any]:
        try:
            response = await self._link.send(leader, ListOffsets(which, committed, topics))
        except errors.KafkaError as error:
            return {Partition(topic, number): error for topic, wanted in topics.items() for number, _ in wanted}
        return {
            Partition(topic, number): _error(code, Partition(topic, number)) if code else offset
            for (topic, number), code, offset in response.partitions
        }

    async def _fetch_commits(self, settled: bool, partitions: set[Partition]) -> dict[Partition, Committed | Exception]:
        response = await self._link.send(await self._coordinator(), FetchCommits(self._group, partitions, settled))
        codes.check(response.error_code, self._group)
        found: dict[Partition, Committed | Exception] = {}
        for topic, answers in response.topics:
            for number, offset, *_, metadata, code in answers:
                partition = Partition(topic, number)
                if code == codes.UNSETTLED:
                    found[partition] = _Unsettled(f"a transaction that commits {partition} has not ended")
                else:
                    found[partition] = codes.error(code, topic) if code else Committed(offset, metadata or "")
        return found


def _error(code: int, partition: Partition) -> Any:
    return codes.error(code, partition if code in codes.WRONG_LEADER else partition.topic)


def _pick(partitions: Collection[Partition], found: Mapping[Partition, T | Exception]) -> dict[Partition, T]:
    picked = {}
    for partition in partitions:
        answer = found[partition]
        if isinstance(answer, Exception):
            raise answer
        picked[partition] = answer
    return picked
