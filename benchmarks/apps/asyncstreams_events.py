"""The events' jobs on asyncstreams."""

import event_job as job
from event_job import Answer, Request

from asyncstreams import Context, Record, Store, Topology, Tumbling

PAGES = 1000
kept = Store("kept", str)


def keep(record: Record[str, Request], ctx: Context[Answer]) -> None:
    state, request = ctx.state(kept), record.value
    if request.size:
        state.set(job.filler(request))
    else:
        seen = int(state.get("0"))
        state.set(str(seen + 1))
        ctx.emit(Answer(request.n, seen, job.WORKER))


def page(record: Record[str, Request]) -> str:
    return f"page-{(record.offset * 97 + record.partition) % PAGES}"


topology = Topology("benchmark")
if job.JOB == "regroup":
    requests = topology.source(job.SOURCE, value=Request, idle=3).records()
    pages = requests.map(page).key_by(lambda name: name, name="by-page", key=str, value=str)
    pages.window(Tumbling(2)).count(name="views").final().map(lambda views: views.value).sink(job.SINK, value=int)
else:
    topology.source(job.SOURCE, value=Request).process(keep, stores=[kept]).sink(job.SINK, value=Answer)
