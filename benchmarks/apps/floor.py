"""The floor: key lanes on aiokafka and nothing else, to show what pure Python can reach.

It is a yardstick and unfit for use. It survives no rebalance and no error, and has no state, timeouts or progress map.
"""

import asyncio
import gc
from collections import defaultdict, deque

import job
import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.partitioner import murmur2

BUFFER = 40_000
RECORDS_PER_FETCH = 2000
RECORDS_PER_BATCH = 5000
LINGER = 0.005


class Outbox(dict):
    """Maps a key to the queue of its output partition."""

    def __init__(self, producer):
        self.producer = producer
        self.queues = [[] for _ in range(job.PARTITIONS)]
        self.filled = asyncio.Event()
        self.sending = asyncio.Lock()

    def __missing__(self, key):
        queue = self[key] = self.queues[(murmur2(key) & 0x7FFFFFFF) % job.PARTITIONS]
        return queue

    async def send_forever(self):
        while True:
            await self.filled.wait()
            await asyncio.sleep(LINGER)
            self.filled.clear()
            await self.send()

    async def send(self):
        async with self.sending:
            deliveries = []
            for partition, queue in enumerate(self.queues):
                outputs = queue.copy()
                queue.clear()
                for start in range(0, len(outputs), RECORDS_PER_BATCH):
                    batch = self.pack(outputs[start : start + RECORDS_PER_BATCH])
                    deliveries.append(await self.producer.send_batch(batch, job.SINK, partition=partition))
            await asyncio.gather(*deliveries)

    def pack(self, outputs):
        batch = self.producer.create_batch()
        for key, value in outputs:
            batch.append(key=key, value=value, timestamp=None)
        batch.close()
        return batch


class Lanes:
    def __init__(self, consumer, outbox):
        self.consumer = consumer
        self.outbox = outbox
        self.by_key = {}
        self.ready = deque()
        self.sleepers = []
        self.unfinished = defaultdict(dict)  # Per partition, offsets in rising order.
        self.positions = {}
        self.buffered = 0
        self.has_room = asyncio.Event()

    async def fetch_forever(self):
        while True:
            if self.buffered >= BUFFER:
                self.has_room.clear()
                await self.has_room.wait()
            fetched = await self.consumer.getmany(timeout_ms=100, max_records=RECORDS_PER_FETCH)
            for partition, records in fetched.items():
                self.admit(partition, records)
            if self.ready and self.sleepers:
                self.sleepers.pop().set_result(None)
            await asyncio.sleep(0)

    def admit(self, partition, records):
        by_key, ready, unfinished = self.by_key, self.ready, self.unfinished[partition]
        for record in records:
            unfinished[record.offset] = None
            lane = by_key.get(record.key)
            if lane is None:
                lane = by_key[record.key] = deque()
                ready.append(lane)
            lane.append((record, unfinished))
        self.buffered += len(records)
        self.positions[partition] = records[-1].offset + 1

    async def serve_forever(self):
        """One slot. It wakes a sleeping slot only while lanes wait, so handlers that never suspend need few."""
        ready, sleepers, outbox, filled = self.ready, self.sleepers, self.outbox, self.outbox.filled.set
        decode, work, encode = job.decode, job.work, job.encode
        while True:
            while not ready:
                sleepers.append(woken := asyncio.get_running_loop().create_future())
                await woken
            lane = ready.popleft()
            if ready and sleepers:
                sleepers.pop().set_result(None)
            record, unfinished = lane.popleft()
            key = record.key
            outbox[key].append((key, encode(await work(decode(record.value)))))
            filled()
            del unfinished[record.offset]
            if lane:
                ready.append(lane)
            else:
                del self.by_key[key]
            self.buffered -= 1
            if self.buffered == BUFFER // 2:
                self.has_room.set()

    async def commit_forever(self):
        while True:
            await asyncio.sleep(1)
            offsets = {each: next(iter(self.unfinished[each]), end) for each, end in self.positions.items()}
            await self.outbox.send()
            if offsets:
                await self.consumer.commit(offsets)


async def main():
    consumer = AIOKafkaConsumer(
        job.SOURCE,
        bootstrap_servers=job.BROKERS,
        group_id=job.GROUP,
        auto_offset_reset="earliest",
        enable_auto_commit=False,
        session_timeout_ms=job.SESSION_MS,
        heartbeat_interval_ms=job.HEARTBEAT_MS,
    )
    producer = AIOKafkaProducer(bootstrap_servers=job.BROKERS, enable_idempotence=True, max_batch_size=500_000)
    outbox = Outbox(producer)
    lanes = Lanes(consumer, outbox)
    async with consumer, producer, asyncio.TaskGroup() as tasks:
        for _ in range(job.CONCURRENCY):
            tasks.create_task(lanes.serve_forever())
        tasks.create_task(outbox.send_forever())
        tasks.create_task(lanes.commit_forever())
        gc.freeze()
        gc.set_threshold(job.GC_THRESHOLD)
        await lanes.fetch_forever()


uvloop.run(main())
