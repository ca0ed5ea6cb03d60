"""The jobs on asyncstreams, as a user would write them. Every setting has its default unless a flag changes it."""

import job
import msgspec
from job import Done, Job

import asyncstreams
from asyncstreams import Context, Record, Topology


def copy(jobs):
    if job.OPTION == "guarded":
        return jobs.map(job.wait, timeout=5, retry=asyncstreams.Retry(3))
    return jobs.map(job.wait)


def plain(jobs):
    if job.OPTION == "threads":
        return jobs.map(job.blocking, run_in="thread", concurrency=200)
    return jobs.map(job.blocking)


def flaky(jobs):
    return jobs.map(job.flaky, retry=asyncstreams.Retry(2, delay=job.RETRY_DELAY, jitter=0))


def http(jobs):
    if job.OPTION:
        return jobs.map(job.call, concurrency="auto" if job.OPTION == "auto" else int(job.OPTION))
    return jobs.map(job.call)


def limited(jobs):
    return jobs.map(job.wait, rate=asyncstreams.Limit(int(job.OPTION), per=1, scope="app"))


def count(jobs):
    seen = asyncstreams.Store("seen", int)

    def tally(record: Record[str, Job | Done], ctx: Context[Done]) -> None:
        state = ctx.state(seen)
        n = state.get(0)
        state.set(n + 1)
        ctx.emit(Done(n))

    return jobs.process(tally, stores=[seen])


def typical(jobs):
    """Every record passes the filter and takes both branches, so the work is that of `copy` and `count` together."""
    never_reached = asyncstreams.Limit(10_000_000, per=1)
    valid = jobs.filter(lambda each: each.n >= 0)
    done = valid.map(job.wait, timeout=5, retry=asyncstreams.Retry(3), rate=never_reached)
    done.sink(f"{job.SINK}-2", value=Done, headers={"source": "benchmark"})
    return count(done)


def keep(jobs):
    kept = asyncstreams.Store("kept", str)

    def store(record: Record[str, Job], ctx: Context[Done]) -> None:
        state = ctx.state(kept)
        ctx.emit(Done(0 if state.get() is None else 1))
        state.set(job.kept_value(record.value))

    return jobs.process(store, stores=[kept])


def window(jobs):
    counts = jobs.window(asyncstreams.Tumbling(job.WINDOW_SECONDS)).count(name="seen")
    return counts.changes().map(lambda update: Done(update.value - 1))


def timers(jobs):
    def postpone(record: Record[str, Job], ctx: Context[Done]) -> None:
        ctx.schedule("silence", after=365 * 86400)
        ctx.emit(Done(record.value.n))

    def on_silence(timer, ctx: Context[Done]) -> None:
        raise RuntimeError("no timer is due within a run")

    return jobs.process(postpone, on_timer=on_silence, name="silence")


def table_join(jobs):
    """A key's records update the two tables in turn."""

    def newest(pair: tuple[Job | None, Job | None]) -> Done:
        left, right = pair
        return Done(max(left.n if left else 0, right.n if right else 0))

    even = jobs.filter(lambda each: each.n % 2 == 0).to_table(name="even")
    odd = jobs.filter(lambda each: each.n % 2 == 1).to_table(name="odd")
    return even.outer_join(odd, name="pairs").changes().map(newest)


REFERRED = 10_000


class Row(msgspec.Struct):
    key: str
    job: Job


class Total(Done):
    """`key` and `n` are those of the row that has just entered, so that the output can be checked."""

    key: str = ""
    ids: int = 0


def regrouping(jobs):
    """Rows are grouped by their draw, so nearly every record takes its row from one group to another."""

    def row(record: Record[str, Job]) -> Row:
        return Row(record.key, record.value)

    def add(total: Total, row: Row) -> Total:
        return Total(row.job.n, row.key, total.ids + row.job.id)

    def subtract(total: Total, row: Row) -> Total:
        return Total(0, "", total.ids - row.job.id)

    groups = jobs.records().map(row).to_table(name="rows").group_by(lambda row: row.job.draw, name="draws", key=int)
    totals = groups.aggregate(lambda: Total(0), add, subtract, name="totals")
    return totals.changes().filter(lambda total: total and total.key).key_by(lambda total: total.key, key=str)


def foreign_join(jobs):
    """Every record is a new row, and refers to one of the first records."""

    def reference(each: Job) -> str:
        return f"{each.id % REFERRED:08d}"

    def done(pair: tuple[Job, Job]) -> Done:
        return Done(pair[0].n + pair[1].n)

    referred = jobs.filter(lambda each: each.id < REFERRED).to_table(name="referred")
    return jobs.to_table(name="rows").join(referred, on=reference, name="pairs").changes().map(done)


JOBS = {steps.__name__: steps for steps in (copy, plain, flaky, http, limited, count, typical, keep, window, timers)}
JOBS |= {steps.__name__: steps for steps in (table_join, regrouping, foreign_join)}

settings = {"dead_letter": f"{job.GROUP}-dead"} if job.JOB == "typical" else {}
topology = Topology("benchmark", **settings)
JOBS[job.JOB](topology.source(job.SOURCE, value=Job)).sink(job.SINK, value=Done)
