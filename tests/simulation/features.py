"""The features that a finished run has reached, and those that its scenario only contains."""

from collections import Counter, defaultdict

from asyncstreams._formats import names
from asyncstreams._observe.meter import Meter
from tests.simulation import relations
from tests.simulation.model import DEAD
from tests.simulation.oracle import TableWorld
from tests.simulation.scenario import CLUSTER_FAULTS, DISK_FAULTS, GROUP, REQUEST_FAULTS, WORKER_FAULTS
from tests.simulation.steps import Call

HAPPENED, CONTAINED = "happened", "in the scenario"

_FAULTS = (*WORKER_FAULTS, *REQUEST_FAULTS, *CLUSTER_FAULTS, *DISK_FAULTS)
_COUNTERS = {
    "retried": "a call was retried",
    "late": "a record was late",
    "superseded": "a record was superseded",
    "checkpoints_stored": "a checkpoint was stored",
    "checkpoints_reused": "a checkpoint was replayed",
}


def features(world):
    """Whether the run has reached each feature, by the kind of evidence and the feature's name."""
    steps = _counts_by_step(world)
    happened = _of_workers(world) | {
        what: any(each[name] for each in steps.values()) for name, what in _COUNTERS.items()
    }
    contained = _settings(world.scenario)
    if isinstance(world, TableWorld):
        happened |= _of_tables(world)
    else:
        happened |= _of_steps(world, steps) | _of_controls(world)
        contained |= _options(world.scenario)
    evidence = {HAPPENED: happened, CONTAINED: contained}
    return {(kind, name): bool(reached) for kind, found in evidence.items() for name, reached in found.items()}


def _counts_by_step(world):
    """The workers' own counters. A step of the scenario may be several nodes, whose names start with its own."""
    steps = defaultdict(Counter)
    for worker in world.workers:
        for node, counts in Meter(worker).read([]).steps.items():
            steps[node.partition("-")[0]].update({name: getattr(counts, name) for name in ("done", *_COUNTERS)})
    return steps


def _of_workers(world):
    counts = world.counts
    written = {partition.topic for partition, records in world.ledger.records.items() if records}
    return {
        **{f"fault: {fault}": counts[fault] for fault in _FAULTS},
        "a record was parked": any(topic.endswith(".parked") for topic in written),
        "a record was repartitioned": any(topic.endswith(".repartition") for topic in written),
        "a record became a dead letter": DEAD in written,
        "a commit passed over unfinished records": any(commit.finished for commit in world.ledger.commits),
        "progress overflowed into its topic": names.progress(GROUP) in written,
        "a standby took over": counts["warm takeover"] and world.settings.standby_replicas,
        "a task moved to a copy that was made for it": counts["warm takeover"] and not world.settings.standby_replicas,
        "a stalled worker had to say why": counts["stall"],
    }


def _of_steps(world, steps):
    ran = [step for stage in world.scenario.stages for step in stage if steps[step.name]["done"]]
    found = {f"step ran: {type(step).__name__}": True for step in ran}
    attempts = world.service.attempts
    found["a retry followed a committed attempt"] = attempts and any(made for *_, made in attempts.tries)
    return found


def _of_controls(world):
    return {
        "control: a pause was written": world.operator.pauses,
        "control: a limit was written": world.counts["set"],
        "control: a retry was written": world.counts["retry"],
        "control: a skip was written": world.operator.skips,
        "control: a skip took a record": world.operator.skipped,
    }


def _of_tables(world):
    tables = world.scenario.relations
    found = {
        f"table ended with rows: {type(table).__name__}": True for table in tables if world.final_states[table.name]
    }
    joins = [table for table in tables if isinstance(table, relations.ForeignJoin)]
    found["a foreign-key reference changed"] = any(_reference_changed(world, join) for join in joins)
    found["a scan returned rows"] = any(world.scans.values())
    return found


def _reference_changed(world, join):
    """From one row to another. This shows only if the left-hand table has a sink."""
    references = {}
    for key, value in world.written(f"{join.sources[0]}-out"):
        before = references.get(key)
        references[key] = after = None if value is None else join._reference(value)
        if before != after and None not in (before, after):
            return True
    return False


def _settings(scenario):
    return {
        "exactly_once": scenario.settings["guarantee"] == "exactly_once",
        "several workers": scenario.workers > 1,
        "standbys": scenario.workers > 1 and scenario.settings["standby_replicas"],
        "a backfill": scenario.backfill,
    }


def _options(scenario):
    steps = [step for stage in scenario.stages for step in stage]
    options = [step.options for step in steps if isinstance(step, Call)]
    return {
        "tenants": scenario.tenancy.options,
        "tenant_concurrency": scenario.tenancy.options.get("tenant_concurrency"),
        "order by partition": scenario.order == "partition",
        "state with a ttl": any(getattr(step, "ttl", None) for step in steps),
        "adaptive concurrency": any(each.get("concurrency") == "auto" for each in options),
        "a keyed rate": any(each["rate"]._key for each in options if "rate" in each),
        **{f"supersede: {mode}": scenario.supersede == mode for mode in ("waiting", "running")},
        **{f"step option: {name}": any(name in each for each in options) for name in ("timeout", "rate", "breaker")},
    }
