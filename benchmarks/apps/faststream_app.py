"""FastStream with a batch subscriber, and with its decoding, validation and logging turned off."""

import job
import uvloop
from faststream import AckPolicy, FastStream
from faststream.kafka import KafkaBroker

broker = KafkaBroker(
    job.BROKERS, enable_idempotence=True, linger_ms=5, max_batch_size=900_000, apply_types=False, logger=None
)


async def undecoded(message):
    return message.raw_message


def send(key, value):
    return broker.publish(value, job.SINK, key=key, no_confirm=True)


@broker.subscriber(
    job.SOURCE,
    group_id=job.GROUP,
    auto_offset_reset="earliest",
    ack_policy=AckPolicy.ACK,
    decoder=undecoded,
    batch=True,
    max_records=job.BATCH,
    batch_timeout_ms=10,
    max_partition_fetch_bytes=job.FETCH_BYTES,
    session_timeout_ms=job.SESSION_MS,
    heartbeat_interval_ms=job.HEARTBEAT_MS,
)
async def handle(records):
    await job.run_and_deliver(((record.key, record.value) for record in records), send)


uvloop.run(FastStream(broker, logger=None).run())
