"""The last line of a run on files."""

from asyncstreams._calls.call import Call
from asyncstreams._cli.files.broker import FileBroker
from asyncstreams._observe.text import counted
from asyncstreams._worker.worker import Worker


def summarize(worker: Worker, broker: FileBroker, lines: int, seconds: float, *, complete: bool) -> str:
    programs = worker.programs.values()
    operators = [each for program in programs for each in (*program.operators.values(), *program.sources.values())]
    skipped = sum(operator.given_up for operator in operators) - broker.dead_letters
    facts = [f"{counted(lines, broker.unit)} in", f"{counted(broker.printer.count, 'record')} out"]
    facts += [counted(broker.dead_letters, "dead letter")] if broker.dead_letters else []
    facts += [f"{skipped:,} skipped"] if skipped > 0 else []
    superseded = sum(source.superseded for program in programs for source in program.sources.values())
    facts += [f"{superseded:,} superseded"] if superseded else []
    if not complete:
        return f"Stopped early, after {seconds:.1f} s: {', '.join(facts)}."
    timings = [operator.latencies for operator in operators if isinstance(operator, Call)]
    calls, spent = sum(timing.count for timing in timings), sum(timing.total for timing in timings)
    return f"Done in {seconds:.1f} s: {', '.join(facts)}.{_gain(calls, spent, seconds)}"


def _gain(calls: int, spent: float, seconds: float) -> str:
    if not calls:
        return ""
    if spent < 1.5 * seconds:
        return f" Its {counted(calls, 'call')} took {spent:,.1f} s in all, so there was little for concurrency to gain."
    ratio = f"{spent / seconds:,.{1 if spent < 10 * seconds else 0}f}"
    return f" Concurrency fitted {spent:,.1f} s of calls into that time, {ratio} at once on average."
