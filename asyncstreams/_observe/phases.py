"""The verdicts of a worker that is not simply at work: one that starts, stops, restores or has lost its broker."""

from asyncstreams._broker.protocol import Holdup, Partition
from asyncstreams._observe.status import Verdict
from asyncstreams._observe.text import counted, duration, printable
from asyncstreams._worker.followers import Followers
from asyncstreams._worker.membership import Membership
from asyncstreams._worker.worker import Worker

_BROKER_PATIENCE = 2
_CHECK_THE_BROKER = "Check the brokers and the network. Work goes on by itself when they are back."
_REMEDIES = {
    "quota": "Raise the quota of this user or client id, or set compression. More workers would share the same quota.",
    "replicas": "Bring the partition's brokers back, or lower min.insync.replicas. Work then goes on by itself.",
    "leader": "Check that every broker reaches the controller. Work goes on by itself after an election.",
    "transaction": (
        "Look up how it ended in __transaction_state. If it was aborted, run kafka-transactions.sh abort, and work "
        "goes on by itself. If it was committed, that would lose records: see the troubleshooting page first."
    ),
}


def is_ready(worker: Worker) -> bool:
    """A later rebalance does not count, or each step of a rolling restart would take every worker out of service."""
    membership = worker.membership
    if membership.assignment is None or worker.context.shutdown.begun.is_set():
        return False
    if membership.followers.awaited and not membership.lifecycles:
        return False
    return worker.tables.loaded and all(lifecycle.task for lifecycle in list(membership.lifecycles.values()))


def phase(worker: Worker, unanswered: dict[Partition, float]) -> Verdict | None:
    """`unanswered` says since when each partition's leader has been silent."""
    shutdown = worker.context.shutdown
    membership = worker.membership
    if shutdown.failure:
        return Verdict("stopping", f"The worker is stopping on {type(shutdown.failure).__name__}.", "See its log.")
    if trouble := outage(worker, unanswered):
        return trouble
    if shutdown.begun.is_set():
        return Verdict("stopping", "The worker is stopping: it finishes its running calls and commits.")
    if membership.leaving:
        return Verdict("stopping", "The worker is stopping: it works on until others have caught up with its state.")
    if not worker.started.is_set():
        doing = "opening its resources" if hasattr(worker.context.topics, "layout") else "connecting to the broker"
        return Verdict("starting", f"The worker is starting: it is {doing}.")
    if membership.unstable_since is not None:
        waited = duration(worker.loop.time() - membership.unstable_since)
        remedy = "If it lasts, look for a worker that was killed, keeps restarting, or has a blocked loop."
        return Verdict("rebalance", f"The worker has waited {waited} for its group to share out partitions.", remedy)
    if membership.assignment and membership.assignment.standby:
        summary = "The worker stands by, since newer ones in its group have other inputs or another guarantee."
        return Verdict("standby", summary, "Finish the deploy, or stop the newer workers to go back.")
    return _restore(worker, membership)


def outage(worker: Worker, unanswered: dict[Partition, float]) -> Verdict | None:
    """A quota or a node that is out of reach matters only if something waits for it."""
    holdups = worker.context.broker.holdups()
    if lasting := [holdup for holdup in holdups if holdup.kind not in ("network", "quota")]:
        return held_up(lasting[0])
    silence = _silence(worker, unanswered)
    return held_up(holdups[0], silence.summary) if silence and holdups else silence


def held_up(holdup: Holdup, symptom: str = "") -> Verdict:
    summary = f"{symptom} {printable(holdup.message[:400])}".lstrip()
    return Verdict("broker", summary, _REMEDIES.get(holdup.kind, _CHECK_THE_BROKER))


def _silence(worker: Worker, unanswered: dict[Partition, float]) -> Verdict | None:
    now = worker.loop.time()
    since, why = min(worker.context.outage.waiting.values(), default=(now, ""))
    if now - since >= _BROKER_PATIENCE:
        why = printable(why.partition("\n")[0][:300]).rstrip(".")
        return Verdict(
            "broker", f"Requests to the broker have failed for {duration(now - since)} ({why}).", _CHECK_THE_BROKER
        )
    if silent := [partition for partition, since in unanswered.items() if now - since >= _BROKER_PATIENCE]:
        names = f"{silent[0]}" + (f" and {counted(len(silent) - 1, 'other partition')}" if silent[1:] else "")
        return Verdict("broker", f"The broker has stopped answering for {names}.", _CHECK_THE_BROKER)
    return None


def _catching_up(followers: Followers) -> Verdict | None:
    if not followers.awaited:
        return None
    lags = [followers.by_task[task].lag for task in followers.awaited]
    to_go = "" if None in lags else f", with {counted(sum(filter(None, lags)), 'offset')} to go"
    summary = f"The state of {counted(len(lags), 'partition')} is being copied{to_go}."
    return Verdict("restore", summary, "Wait. Other workers run them until this one has caught up.")


def _restore(worker: Worker, membership: Membership) -> Verdict | None:
    if not worker.tables.loaded:
        return Verdict("restore", "Global tables are loading.", "Wait. Compacted topics load faster.")
    if not (waiting := [lifecycle for lifecycle in membership.lifecycles.values() if not lifecycle.task]):
        return None if membership.lifecycles else _catching_up(membership.followers)
    if not (restores := [lifecycle.restoring for lifecycle in waiting if lifecycle.restoring]):
        return Verdict("starting", f"The worker is taking over {counted(len(waiting), 'partition')}.")
    done, total = sum(each.done for each in restores), sum(each.total for each in restores)
    summary = f"The state of {counted(len(restores), 'partition')} is being restored"
    summary += f", at {done:,} of {counted(total, 'offset')}." if total else "."
    return Verdict(
        "restore", summary, "Wait. With state_dir on a disk that outlives the worker, it reads only what is new."
    )
