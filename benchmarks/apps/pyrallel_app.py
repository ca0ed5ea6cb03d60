"""pyrallel-consumer with its asyncio engine in key order. It has no producer, so the handler brings aiokafka's."""

import asyncio

import job
import uvloop
from aiokafka import AIOKafkaProducer
from pyrallel_consumer.config import KafkaConfig
from pyrallel_consumer.consumer import PyrallelConsumer


async def main():
    config = KafkaConfig(
        BOOTSTRAP_SERVERS=[job.BROKERS], CONSUMER_GROUP=job.GROUP, SESSION_TIMEOUT_MS=job.SESSION_MS, dlq_enabled=False
    )
    config.parallel_consumer.execution.max_in_flight = job.CONCURRENCY
    async with AIOKafkaProducer(bootstrap_servers=job.BROKERS, enable_idempotence=True, max_batch_size=900_000) as out:

        async def handle(item):
            done = await job.work(job.decode(item.payload))
            await out.send_and_wait(job.SINK, job.encode(done), item.key)

        await PyrallelConsumer(config, handle, job.SOURCE).start()
        await asyncio.Event().wait()


uvloop.run(main())
