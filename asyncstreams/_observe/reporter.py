"""Writes a worker's status to the group's topic for reports, if there is one.

A worker with `http` makes the topic, and every worker writes to it once it exists. Nothing here may stop or hold up
a worker, and nothing that comes from a record is written: see `hidden_keys`.
"""

import logging
import math
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from uuid import uuid4

import anyio
import msgspec

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._broker.protocol import Broker, Partition, Producer, Refused, TopicSpec
from asyncstreams._formats import names, reports
from asyncstreams._formats.reports import Report
from asyncstreams._observe.group import REPORT_EVERY
from asyncstreams._observe.observer import Observer
from asyncstreams._task.background import background
from asyncstreams._worker.worker import Worker

log = logging.getLogger("asyncstreams")

_AN_HOUR = "3600000"
_RETENTION = {"cleanup.policy": "delete", "retention.ms": _AN_HOUR}
_MOST_WINDOWS = 200
_SHARE_OF_THE_LOOP = 0.01
_LONGEST_REUSE = 10
_AFTER_A_REFUSAL = 60
_LAST_WORD_WITHIN = 1


async def create_topic(broker: Broker, topic: str) -> None:
    try:
        await broker.create_topics([TopicSpec(topic, 1, _RETENTION | {"segment.ms": _AN_HOUR})])
    except Refused:  # A managed service may keep the segments to itself.
        await broker.create_topics([TopicSpec(topic, 1, _RETENTION)])


class Reporter:
    def __init__(self, worker: Worker, observer: Observer) -> None:
        self._context = context = worker.context
        self.id = uuid4().hex
        self.name = context.settings.instance_id or f"{socket.gethostname()} pid {os.getpid()}"
        self.started = context.environment.wall()
        self.partition = Partition(names.reports(context.settings.group), 0)
        self.refusal = ""  # Why this worker cannot report.
        self.has_reported = False
        self._worker = worker
        self._observer = observer
        self._producer: Producer | None = None
        self._last = b""
        self._good_until = -math.inf

    @asynccontextmanager
    async def reporting(self) -> AsyncIterator[None]:
        try:
            async with background(lambda error: log.error("Reports have ended.", exc_info=error)) as chores:
                chores.start(self._keep_reporting())
                yield
            if self.has_reported and self._worker.patient:
                with anyio.move_on_after(_LAST_WORD_WITHIN), suppress(AsyncStreamsError):
                    await self._send(self._report() if self._context.shutdown.failure else None)
        finally:
            if self._producer:
                await self._producer.close()

    async def _keep_reporting(self) -> None:
        context = self._context
        while not hasattr(context.topics, "layout"):
            await context.environment.rest(0.1)
        while True:
            try:
                if await self._has_topic():
                    await self._send(self._recent_report())
                    self.has_reported = True
                    self.refusal = ""
            except Refused as refusal:
                if not self.refusal:
                    log.warning("This worker will not show in the view of the whole group. %s", refusal)
                self.refusal = str(refusal)
                await context.environment.rest(_AFTER_A_REFUSAL)
            except AsyncStreamsError as error:
                log.debug("A report was not sent: %s", error)
            await context.environment.rest(REPORT_EVERY)

    async def _has_topic(self) -> bool:
        context = self._context
        topic = self.partition.topic
        if self.has_reported or topic in context.topics.layout.counts:
            return True
        if not context.settings.http:
            return False
        if not context.settings.create_topics:
            raise Refused(f"For that view, create --topic {topic} --partitions 1 --config retention.ms={_AN_HOUR}")
        await create_topic(context.broker, topic)
        return True

    def _recent_report(self) -> bytes:
        """A survey visits every unfinished record. With very many of them, the last report is sent again."""
        now = self._worker.loop.time()
        if now >= self._good_until:
            stopwatch = self._context.environment.stopwatch
            began = stopwatch()
            self._last = self._report()
            self._good_until = now + min((stopwatch() - began) / _SHARE_OF_THE_LOOP, _LONGEST_REUSE)
        return self._last

    def _report(self) -> bytes:
        status = self._observer.without_user_data()
        if len(status.partitions) > _MOST_WINDOWS:
            status = replace(status, partitions=tuple(replace(each, window=()) for each in status.partitions))
        history = tuple((second, round(rate, 1), backlog, lag) for second, rate, backlog, lag in status.history)
        return reports.encode(Report(self.name, self.started, msgspec.to_builtins(replace(status, history=history))))

    async def _send(self, value: bytes | None) -> None:
        producer = self._producer or await self._context.broker.producer()
        self._producer = None  # It is of no more use if the call fails or is cancelled.
        try:
            await producer.send({self.partition: [(self.id.encode(), value, self._context.environment.wall(), ())]})
            self._producer = producer
        finally:
            if self._producer is None:
                with anyio.CancelScope(shield=True):
                    await producer.close()
