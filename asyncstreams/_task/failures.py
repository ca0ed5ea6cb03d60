"""What becomes of a record that has no attempt left: a dead letter, a skip, or the end of the app."""

import codecs
import logging
from types import TracebackType

from asyncstreams._api.errors import RecordError
from asyncstreams._api.record import DeadLetter, Record
from asyncstreams._calls.retries import kind_of, message_of, unwrap
from asyncstreams._core.job import SUSPENDED, Job, Operator
from asyncstreams._core.ports import Tracer
from asyncstreams._formats import Unreadable, letters
from asyncstreams._operators.stateful import StillLate
from asyncstreams._task.context import WorkerContext

log = logging.getLogger("asyncstreams")

_MAX_ERROR_TEXT = 2000


class Skipped(Exception):
    """Stands for the error in the dead letter of a record that a skip has taken."""


class FailurePolicy:
    def __init__(self, context: WorkerContext, tracer: Tracer | None) -> None:
        self._context = context
        self._tracer = tracer
        self._streaks: dict[Operator, tuple[int, int]] = {}  # How many were given up in a row, and `done` by then.

    def give_up(self, job: Job, operator: Operator, error: BaseException, attempts: int) -> Operator | None:
        """Returns None if the job has now finished with no effects but its dead letter, and else `SUSPENDED`."""
        if self._tracer:
            self._tracer.fail(job, operator, error)
        if self._context.shutdown.failure or job.dead:
            return SUSPENDED
        error = unwrap(error)
        still_late = isinstance(error, StillLate)
        policy = "dead_letter" if still_late and self._context.settings.dead_letter else operator.on_error
        if advice := _why_to_stop(job, error, policy):
            return self._stop(job, operator, error, advice)
        _discard_effects(job)
        if policy == "dead_letter":
            try:
                self._dead_letter(job, operator, error, attempts)
            except ValueError as refusal:
                return self._stop(job, operator, error, f"It cannot be dead-lettered either. {refusal}")
        operator.given_up += 1
        operator.given_up_on = type(error).__name__
        self._context.warnings.rarely(
            (operator, "given up"),
            "%s It was %s (%d so far in this step).",
            _what_happened(job, operator, error),
            "dead-lettered" if policy == "dead_letter" else "skipped",
            operator.given_up,
        )
        if not still_late and (limit := self._context.settings.failure_limit):
            self._count(job, operator, error, limit)
        return None

    def skip(self, operator: Operator, attempts: int, reason: str, job: Job) -> Operator | None:
        """Gives up a record that stood at `operator`, whatever its `on_error`. That counts towards no limit."""
        if self._context.shutdown.failure or job.dead:
            return SUSPENDED
        error = Skipped(f"by a control: {reason}" if reason else "by a control")
        _discard_effects(job)
        if self._context.settings.dead_letter:
            try:
                self._dead_letter(job, operator, error, attempts)
            except ValueError as refusal:
                return self._stop(job, operator, error, f"It cannot be dead-lettered. {refusal}")
        if self._tracer:
            self._tracer.fail(job, operator, error)
        operator.given_up += 1
        operator.given_up_on = type(error).__name__
        fate = "is a dead letter" if self._context.settings.dead_letter else "is dropped, since no dead_letter is set"
        log.warning("A skip has taken %s in step %s. It %s.", _place(job), operator.name, fate)
        return None

    def _count(self, job: Job, operator: Operator, error: BaseException, limit: int) -> None:
        """At `failure_limit` the app stops, or else the record's tenant is paused."""
        advice = "If that is no outage, raise failure_limit."
        if (tenant := job.tenant) is None:
            if self._lengthen_streak(operator) == limit:
                self._stop(job, operator, error, f"The step has given up {limit} records in a row. {advice}")
        elif tenant.gave_up(operator, limit):
            streak = f"The step has given up {limit} records of tenant {tenant.name!r} in a row"
            if self._context.environment.as_json:  # Nobody could resume it in a run over files.
                self._stop(job, operator, error, f"{streak}. {advice}")
            else:
                log.error("%s %s, so that tenant is paused. %s", _what_happened(job, operator, error), streak, advice)

    def _lengthen_streak(self, operator: Operator) -> int:
        count, done = self._streaks.get(operator, (0, 0))
        count = count + 1 if done == operator.done else 1
        self._streaks[operator] = (count, operator.done)
        return count

    def _dead_letter(self, job: Job, operator: Operator, error: BaseException, attempts: int) -> None:
        topic = self._context.settings.dead_letter
        if (found := job.record) is None or topic is None:
            raise ValueError("No dead_letter topic is set.")
        record = Record(found.key, found.value, found.headers, found.timestamp, *job.partition, found.offset)

        def send(error_text: str) -> None:
            letter = DeadLetter(record, operator.name, error_text, attempts, job.id().hex())
            headers = letters.encode_headers(job.task.group, letter)
            now = self._context.environment.wall()
            self._context.destinations.get(topic).send(job, found.key, found.value, now, headers)

        try:
            send(describe(error))
        except ValueError:  # Too large for the topic, and the error's text is the one part that can give way.
            send(describe(error, 60))
        if job.task.checkpoints is not None:
            job.task.checkpoints.keep_for_replay(job)

    def _stop(self, job: Job, operator: Operator, error: BaseException, advice: str) -> Operator:
        stop = RecordError(
            f"{_what_happened(job, operator, error)} {advice}",
            step=operator.name,
            topic=job.partition.topic,
            partition=job.partition.number,
            offset=job.record.offset if job.record else None,
            key=job.key,
        )
        stop.__cause__ = error.with_traceback(_from_user_code(error.__traceback__))
        self._context.shutdown.fail(stop)
        return SUSPENDED


def _why_to_stop(job: Job, error: BaseException, policy: str) -> str | None:
    if isinstance(error, Unreadable) or not isinstance(error, Exception):
        return "That is not the record's fault, so on_error does not apply."
    if policy == "stop":
        return "To go on past such records, set dead_letter or on_error."
    if job.unskippable and (policy == "skip" or job.record is None):
        return (
            "It carries a table's change, and the tables made from that would stay wrong without it. Catch the error "
            "in the step, or write changes() to a topic and do the work where that is read."
        )
    if policy == "dead_letter" and job.record is None:
        return "It has no record to dead-letter. Fix it, or set on_error='skip'."
    return None


def _discard_effects(job: Job) -> None:
    if job.record:
        job.roll_back(0)
    elif job.state is not None and job.undo:
        # A timer that is skipped has fired all the same, and what a window's closing changed must be committed.
        job.state.roll_back(job.undo.copy(), 1)
    job.outputs.clear()
    job.output_size = 0
    job.todo = None
    job.operator = None
    job.context = None


def describe(error: BaseException, most: int = _MAX_ERROR_TEXT) -> str:
    text = message_of(error)
    text = f"{kind_of(error)}: {text}" if text else kind_of(error)
    return text if len(text) <= most else text[:most] + "..."


def show_key(key: bytes | None) -> str:
    """A key as printable text of bounded length."""
    if key is None:
        return "null"
    try:
        shown = repr(codecs.getincrementaldecoder("utf-8")().decode(key[:100], final=len(key) <= 100))
    except UnicodeDecodeError:
        shown = repr(key[:100])
    return shown if len(key) <= 100 else shown + "..."


def _one_line(text: str) -> str:
    """An error may quote a record, and neither a terminal's escapes nor a lone surrogate belongs in a log."""
    return "".join(each if each.isprintable() else " " if each.isspace() else ascii(each)[1:-1] for each in text)


def _place(job: Job) -> str:
    topic, partition = job.partition
    subject = f"offset {job.record.offset}" if job.record else "a timer or window end"
    return f"topic {topic}, partition {partition}, {subject}, key {show_key(job.key)}"


def _what_happened(job: Job, operator: Operator, error: BaseException) -> str:
    text = _one_line(describe(error, 500)).removesuffix(".")
    return f"Step {operator.name} failed on {_place(job)}: {text}."


def _from_user_code(traceback: TracebackType | None) -> TracebackType | None:
    """Drops the frames above the handler's."""
    while traceback:
        module = traceback.tb_frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in ("asyncstreams", "asyncio"):
            break
        traceback = traceback.tb_next
    return traceback
