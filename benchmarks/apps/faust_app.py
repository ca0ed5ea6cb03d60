"""Faust with one agent that takes batches, and raw serializers."""

import faust
import job

app = faust.App(
    job.GROUP,
    broker=f"kafka://{job.BROKERS}",
    key_serializer="raw",
    value_serializer="raw",
    broker_commit_interval=1,
    broker_max_poll_records=job.BATCH,
    stream_buffer_maxsize=2 * job.BATCH,
    producer_acks=-1,
    producer_linger=0.005,
    producer_max_batch_size=900_000,
    topic_allow_declare=False,
    topic_disable_leader=True,
    web_enabled=False,
)
sink = app.topic(job.SINK)


def send(key, value):
    return sink.send(key=key, value=value)


@app.agent(app.topic(job.SOURCE))
async def handle(stream):
    async for events in stream.take_events(job.BATCH, within=5):
        await job.run_and_deliver(((event.key, event.value) for event in events), send)


app.main()
