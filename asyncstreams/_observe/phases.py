"""The verdicts of a worker that is not simply at work: one that starts, stops, restores or has lost its broker."""

from asyncstreams._broker.protocol import Partition
from asyncstreams._observe.status import Verdict
from asyncstreams._observe.text import counted, duration, printable
from asyncstreams._runtime.membership import Membership
from asyncstreams._runtime.worker import Worker

_BROKER_PATIENCE = 2
_CHECK_THE_BROKER = "Check the brokers and the network. Work goes on by itself when they are back."


def membership_of(worker: Worker) -> Membership | None:
    return getattr(worker, "membership", None)


def is_ready(worker: Worker) -> bool:
    """A later rebalance does not count, or each step of a rolling restart would take every worker out of service."""
    membership = membership_of(worker)
    if membership is None or membership.terms is None or worker.commons.stopping.is_set():
        return False
    return worker.tables_loaded and all(tenure.task for tenure in list(membership.tenures.values()))


def phase(worker: Worker, unanswered: dict[Partition, float]) -> Verdict | None:
    """`unanswered` says since when each partition's leader has been silent."""
    commons, membership = worker.commons, membership_of(worker)
    if commons.failure:
        return Verdict("stopping", f"The worker is stopping on {type(commons.failure).__name__}.", "See its log.")
    if outage := _outage(worker, unanswered):
        return outage
    if commons.stopping.is_set():
        return Verdict("stopping", "The worker is stopping: it finishes its running calls and commits.")
    if membership is None or not worker.started.is_set():
        doing = "opening its resources" if hasattr(commons.topics, "layout") else "connecting to the broker"
        return Verdict("starting", f"The worker is starting: it is {doing}.")
    if membership.unstable_since is not None:
        waited = duration(commons.loop.time() - membership.unstable_since)
        remedy = "If it lasts, look for a worker that was killed, keeps restarting, or has a blocked loop."
        return Verdict("rebalance", f"The worker has waited {waited} for its group to share out partitions.", remedy)
    if membership.terms and membership.terms.standby:
        summary = "The worker stands by, since newer ones in its group have other inputs or another guarantee."
        return Verdict("standby", summary, "Finish the deploy, or stop the newer workers to go back.")
    return _restore(worker, membership)


def _outage(worker: Worker, unanswered: dict[Partition, float]) -> Verdict | None:
    now = worker.commons.loop.time()
    since, why = min(worker.commons.outage.waiting.values(), default=(now, ""))
    if now - since >= _BROKER_PATIENCE:
        why = printable(why.partition("\n")[0][:300]).rstrip(".")
        return Verdict(
            "broker", f"Requests to the broker have failed for {duration(now - since)} ({why}).", _CHECK_THE_BROKER
        )
    if silent := [partition for partition, since in unanswered.items() if now - since >= _BROKER_PATIENCE]:
        names = f"{silent[0]}" + (f" and {counted(len(silent) - 1, 'other partition')}" if silent[1:] else "")
        return Verdict("broker", f"The broker has stopped answering for {names}.", _CHECK_THE_BROKER)
    return None


def _restore(worker: Worker, membership: Membership) -> Verdict | None:
    if not worker.tables_loaded:
        return Verdict("restore", "Global tables are loading.", "Wait. Compacted topics load faster.")
    if not (waiting := [tenure for tenure in membership.tenures.values() if not tenure.task]):
        return None
    if not (restores := [tenure.restoring for tenure in waiting if tenure.restoring]):
        return Verdict("starting", f"The worker is taking over {counted(len(waiting), 'partition')}.")
    done, total = sum(each.done for each in restores), sum(each.total for each in restores)
    summary = f"The state of {counted(len(restores), 'partition')} is being restored, at {done:,} of {total:,} offsets."
    return Verdict(
        "restore", summary, "Wait. With state_dir on a disk that outlives the worker, it reads only what is new."
    )
