"""Ends a verdict's remedy with the control commands that would help."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from asyncstreams._calls.call import Call
from asyncstreams._core.job import Job
from asyncstreams._formats.controls import Rate
from asyncstreams._observe.commands import command, flag, key_flag, rate_text
from asyncstreams._observe.hidden_keys import mark_of
from asyncstreams._observe.status import Verdict
from asyncstreams._observe.text import LONGEST_KEY
from asyncstreams._observe.verdicts import Findings


class Action(NamedTuple):
    purpose: str
    verb: str
    flags: tuple[str, ...]


def with_commands(verdict: Verdict, found: Findings) -> Verdict:
    """The commands are alternatives. Pasted all together they are refused, and none of them runs."""
    if not (actions := _actions(verdict, found)):
        return verdict
    commands = tuple(command(found.plan, action.verb, *action.flags) for action in actions)
    purposes = ", or to ".join(action.purpose for action in actions)
    return replace(
        verdict, remedy=f"{verdict.remedy} To {purposes}: {'  or  '.join(commands)}".lstrip(), commands=commands
    )


def _actions(verdict: Verdict, found: Findings) -> list[Action]:
    step = (flag("step", verdict.step),) if verdict.step else ()
    retry = Action("try again now", "retry", step)
    pause = Action("pause the step meanwhile", "pause", step)
    match verdict.kind:
        case "paused" if found.pauses.flags is not None:
            return [Action("lift it", "resume", found.pauses.flags)]
        case "paused_tenant":
            return _for_a_tenant(found)
        case "breaker":
            return [retry]
        case "failing_step":
            return [retry, pause]
        case "giving_up":
            return [pause]
        case "stuck_key":
            overdue = found.snapshot.overdue
            return _for_a_key(min(overdue, key=overdue.__getitem__), found) if overdue else [retry]
        case "hot_key" if found.snapshot.longest and _parks(found.snapshot.longest.head, found):
            key = _key_flags(found.snapshot.longest.head, found)
            return [Action("set the key aside meanwhile", "pause", key)] if key else []
        case "slow_step" if any(job.operator and job.operator.name == verdict.step for job in found.snapshot.overdue):
            return _shorter_timeout(verdict.step, found)
        case "rate_limit" | "concurrency" if verdict.step:
            was_told_to_wait = verdict.kind == "rate_limit" and found.snapshot.told_to_wait
            return _higher_limit(verdict, found) or ([retry] if was_told_to_wait else [])
    return []


def _for_a_tenant(found: Findings) -> list[Action]:
    if found.snapshot.private:
        return []
    held = (job.tenant_name for job, activity in found.snapshot.activities.items() if activity == "tenant_pause")
    names = [name for name, _ in Counter(held).most_common(1) if name is not None]
    return [Action("resume it", "resume", (flag("tenant", name),)) for name in names]


def _for_a_key(job: Job, found: Findings) -> list[Action]:
    record = found.snapshot.describe(job)
    key = _key_flags(job, found)
    actions = []
    if record.error and record.step:
        actions.append(Action("try again now", "retry", key or (flag("step", record.step),)))
    elif record.activity == "running":
        actions += _shorter_timeout(record.step, found)
    if key and job.record is not None:
        topics = sum(
            len(entry.topics) + 2 * len(entry.patterns) for each in found.plan.stages for _, entry in each.entries
        )
        topic = (flag("topic", job.partition.topic),) if topics > 1 else ()
        actions.append(Action("give the record up", "skip", key + topic))
    return actions


def _key_flags(job: Job, found: Findings) -> tuple[str, ...]:
    """Nothing for a key that the status does not show in full."""
    if job.key is None or len(job.key) > LONGEST_KEY:
        return ()
    if found.snapshot.private:
        return (flag("key", mark_of(job) or ""),)
    return (key_flag([job.key]),)


def _parks(job: Job, found: Findings) -> bool:
    return any(stage.parks and stage.name == job.task.stage for stage in found.plan.stages)


def _call(step: str | None, found: Findings) -> Call | None:
    """None for a step that takes no options."""
    if not any(node.name == step and node.function for node in found.plan.nodes):
        return None
    return found.call(step)


def _shorter_timeout(step: str | None, found: Findings) -> list[Action]:
    """A call that has outlived a timeout already would outlive a shorter one too."""
    if (call := _call(step, found)) is None:
        return []
    seconds = max(10, round(5 * (found.steps[call.name].latency or 0)))
    if call.timeout and call.timeout <= seconds:
        return []
    return [Action(f"fail calls after {seconds:,} s", "set", (flag("step", call.name), flag("timeout", f"{seconds}s")))]


def _higher_limit(verdict: Verdict, found: Findings) -> list[Action]:
    call = _call(verdict.step, found)
    if call is None or call.gate is None:
        return []
    step = flag("step", call.name)
    if verdict.kind == "concurrency":
        doubled = Action("double it", "set", (step, flag("concurrency", str(2 * call.gate.permits))))
        return [doubled] if call.gate.running >= call.gate.permits else []
    limit = found.rate(call.name)
    if limit is None or not found.snapshot.count("rate_limit", call.name):
        return []
    rate = Rate(2 * limit._amount, limit._per, "app" if limit._scope == "app" else "worker")
    return [Action("double the rate", "set", (step, flag("rate", rate_text(rate))))]
