"""A loop written by hand on confluent-kafka: take a batch, run its keys at once, wait for all; commit each second."""

import gc
import time

import job
import uvloop
from confluent_kafka import Consumer, Producer

COMMIT_INTERVAL = 1

consumer = Consumer(
    {
        "bootstrap.servers": job.BROKERS,
        "group.id": job.GROUP,
        "auto.offset.reset": "earliest",
        "enable.auto.commit": False,
        "session.timeout.ms": job.SESSION_MS,
        "heartbeat.interval.ms": job.HEARTBEAT_MS,
        "queued.min.messages": max(100_000, job.BATCH),  # The next batch is fetched while this one runs.
        "fetch.queue.backoff.ms": 10,
    }
)
producer = Producer(
    {
        "bootstrap.servers": job.BROKERS,
        "enable.idempotence": True,
        "linger.ms": 5,
        "queue.buffering.max.messages": 1_000_000,
    }
)


def emit(key, value):
    producer.produce(job.SINK, value, key)


def run_plain(messages):
    produce, decode, work, encode, sink = producer.produce, job.decode, job.blocking, job.encode, job.SINK
    for message in messages:
        produce(sink, encode(work(decode(message.value()))), message.key())


loop = uvloop.new_event_loop()
consumer.subscribe([job.SOURCE])
gc.freeze()
gc.set_threshold(job.GC_THRESHOLD)
next_commit, uncommitted = 0, False
while True:
    if messages := consumer.consume(job.BATCH, timeout=0.005 if job.LIVE else 0.2):
        if job.JOB == "plain":
            run_plain(messages)
        else:
            loop.run_until_complete(job.run_batch(((each.key(), each.value()) for each in messages), emit))
        producer.poll(0)
        uncommitted = True
    if uncommitted and time.monotonic() >= next_commit:
        producer.flush()
        consumer.commit(asynchronous=False)  # An asynchronous commit can take in offsets of the next batch.
        next_commit, uncommitted = time.monotonic() + COMMIT_INTERVAL, False
