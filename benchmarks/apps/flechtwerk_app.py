"""flechtwerk, which is always transactional. It runs all the keys of a batch at once, so a semaphore caps the calls."""

import asyncio

import job
import uvloop
from flechtwerk import Event, Flechtwerk, Message, transformer
from flechtwerk.attribute import INT, Attribute
from flechtwerk.transformer import TransformerRunner

ID, N, DRAW = (Attribute(name, INT) for name in ("id", "n", "draw"))
slots = asyncio.Semaphore(job.CONCURRENCY)


@transformer(input_topics=[job.SOURCE])
async def stage(message, state):
    value = message.value
    async with slots:
        done = await job.work(job.Job(value[ID], value[N], value[DRAW], ""))
    yield Message(key=message.key, topic=job.SINK, value=Event({N: done.n}))


def marked(process_batch):
    def mark_and_process(runner, records):
        job.mark_batch()
        return process_batch(runner, records)

    return mark_and_process


async def main():
    TransformerRunner.process_batch = marked(TransformerRunner.process_batch)
    await Flechtwerk.of(
        application_id=job.GROUP,
        client_id="benchmark",
        bootstrap_servers=job.BROKERS,
        stage=stage,
        max_poll_records=job.BATCH,
        compression_type=None,
    ).run()


uvloop.run(main())
