"""The events' job on Quix Streams, which has no standbys."""

import event_job as job
import msgspec
from event_job import Answer, Request
from quixstreams import Application

decode = msgspec.json.Decoder(Request).decode


def keep(raw, state):
    request = decode(raw)
    if request.size:
        state.set("kept", job.filler(request))
        return []
    seen = int(state.get("kept", "0"))
    state.set("kept", str(seen + 1))
    return [msgspec.json.encode(Answer(request.n, seen, job.WORKER))]


app = Application(
    job.BROKERS,
    consumer_group=job.GROUP,
    auto_offset_reset="earliest",
    commit_interval=1,
    consumer_poll_timeout=0.05,
    loglevel="WARNING",
    consumer_extra_config={
        "session.timeout.ms": job.SESSION_MS,
        "heartbeat.interval.ms": 500,
        "fetch.queue.backoff.ms": 10,
        "fetch.wait.max.ms": 100,
    },
    producer_extra_config={"linger.ms": 5, "enable.idempotence": True},
)
requests = app.dataframe(app.topic(job.SOURCE, value_deserializer="bytes"))
requests.apply(keep, stateful=True, expand=True).to_topic(app.topic(job.SINK, value_serializer="bytes"))
app.run()
