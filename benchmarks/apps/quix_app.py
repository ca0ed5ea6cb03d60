"""Quix Streams as documented, one call at a time; or batched, with a sink that runs the keys of a batch at once."""

import job
import uvloop
from confluent_kafka import Producer
from job import Done, decode, encode
from quixstreams import Application
from quixstreams.dataframe.windows import Count
from quixstreams.sinks import BaseSink


class BatchSink(BaseSink):
    def __init__(self):
        super().__init__()
        self.records = []
        self.loop = uvloop.new_event_loop()
        self.producer = Producer(
            {
                "bootstrap.servers": job.BROKERS,
                "enable.idempotence": True,
                "linger.ms": 5,
                "queue.buffering.max.messages": 1_000_000,
            }
        )

    def add(self, value, key, **_):
        self.records.append((key, value))

    def flush(self):
        self.loop.run_until_complete(job.run_batch(self.records, self.emit))
        self.producer.flush()
        self.records.clear()

    def emit(self, key, value):
        self.producer.produce(job.SINK, value, key)


def copy(raw):
    return encode(job.blocking(decode(raw)))


def count(raw, state):
    decode(raw)
    n = state.get("seen", 0)
    state.set("seen", n + 1)
    return encode(Done(n))


def keep(raw, state):
    known = state.get("kept") is not None
    state.set("kept", job.kept_value(decode(raw)))
    return encode(Done(int(known)))


def commit_interval():
    if not job.BATCH:
        return 1
    return 0.02 if job.LIVE else 5  # With a backlog, commit_every ends each batch first.


app = Application(
    job.BROKERS,
    consumer_group=job.GROUP,
    auto_offset_reset="earliest",
    commit_interval=commit_interval(),
    commit_every=job.BATCH,
    consumer_poll_timeout=0.01 if job.LIVE else 1,
    loglevel="WARNING",
    consumer_extra_config={
        "session.timeout.ms": job.SESSION_MS,
        "fetch.queue.backoff.ms": 10,
        "fetch.wait.max.ms": 100,
    },
    producer_extra_config={"linger.ms": 5, "enable.idempotence": True},
)
frame = app.dataframe(app.topic(job.SOURCE, value_deserializer="bytes"))
sink = app.topic(job.SINK, value_serializer="bytes")
if job.BATCH:
    frame.sink(BatchSink())
elif job.JOB == "window":
    counts = frame.apply(decode).tumbling_window(1000 * job.WINDOW_SECONDS).agg(seen=Count()).current()
    counts.apply(lambda window: encode(Done(window["seen"] - 1))).to_topic(sink)
elif job.JOB in ("count", "keep"):
    frame.apply(count if job.JOB == "count" else keep, stateful=True).to_topic(sink)
else:
    frame.apply(copy).to_topic(sink)
app.run()
