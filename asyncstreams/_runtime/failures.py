"""What becomes of a record that has no attempt left: a dead letter, a skip, or the end of the app."""

from types import TracebackType

from asyncstreams._api.errors import RecordError
from asyncstreams._api.record import DeadLetter, Record
from asyncstreams._formats import Unreadable, letters
from asyncstreams._operators.stateful import StillLate
from asyncstreams._runtime.commons import Commons
from asyncstreams._scheduling.calls import unwrap
from asyncstreams._scheduling.job import SUSPENDED, Job, Operator

_MAX_ERROR_TEXT = 2000


def give_up(commons: Commons, job: Job, operator: Operator, error: BaseException, attempts: int) -> Operator | None:
    """Returns None if the job has now finished with no effects but its dead letter, and else `SUSPENDED`."""
    if commons.failure or job.dead:
        return SUSPENDED
    error = unwrap(error)
    policy = "dead_letter" if isinstance(error, StillLate) and commons.settings.dead_letter else operator.on_error
    if isinstance(error, Unreadable) or not isinstance(error, Exception):
        return _stop(commons, job, operator, error, "That is not the record's fault, so on_error does not apply.")
    if policy == "stop":
        return _stop(commons, job, operator, error, "To go on past such records, set dead_letter or on_error.")
    if policy == "dead_letter" and job.record is None:
        return _stop(commons, job, operator, error, "It has no record to dead-letter. Fix it, or set on_error='skip'.")
    _discard_effects(job)
    if policy == "dead_letter":
        try:
            _dead_letter(commons, job, operator, error, attempts)
        except ValueError as refusal:
            return _stop(commons, job, operator, error, f"It cannot be dead-lettered either. {refusal}")
    operator.given_up += 1
    fate = "dead-lettered" if policy == "dead_letter" else "skipped"
    message = "%s It was %s (%d so far in this step)."
    commons.warn_rarely((operator, "given up"), message, _what_happened(job, operator, error), fate, operator.given_up)
    if not isinstance(error, StillLate) and (count := _lengthen_streak(operator)) == commons.settings.failure_limit:
        advice = f"The step has given up {count} records in a row. If that is no outage, raise failure_limit."
        _stop(commons, job, operator, error, advice)
    return None


def _discard_effects(job: Job) -> None:
    if job.state is not None and job.undo:
        if job.record:
            job.state.roll_back(job.undo, 0)
        else:  # A timer that is skipped has fired all the same, and what a window's closing changed must be committed.
            job.state.roll_back(job.undo.copy(), 1)
    job.outputs.clear()
    job.weight, job.todo, job.operator, job.context = 0, None, None, None


def _lengthen_streak(operator: Operator) -> int:
    count, done = operator.streak
    count = count + 1 if done == operator.done else 1
    operator.streak = count, operator.done
    return count


def describe(error: BaseException, most: int = _MAX_ERROR_TEXT) -> str:
    try:
        text = str(error)
    except Exception:
        text = "(its __str__ failed)"
    text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text if len(text) <= most else text[:most] + "..."


def show_key(key: bytes | None) -> str:
    """A key as printable text of bounded length."""
    if key is None:
        return "null"
    try:
        shown = repr(key[:100].decode())
    except UnicodeDecodeError:
        shown = repr(key[:100])
    return shown if len(key) <= 100 else shown + "..."


def _dead_letter(commons: Commons, job: Job, operator: Operator, error: BaseException, attempts: int) -> None:
    if (found := job.record) is None or commons.settings.dead_letter is None:
        raise ValueError("No dead_letter topic is set.")
    record = Record(found.key, found.value, found.headers, found.timestamp, *job.partition, found.offset)
    destination, now = commons.destination(commons.settings.dead_letter), commons.environment.wall()

    def send(error_text: str) -> None:
        letter = DeadLetter(record, operator.name, error_text, attempts, job.id().hex())
        destination.send(job, found.key, found.value, now, letters.encode_headers(job.task.group, letter))

    try:
        send(describe(error))
    except ValueError:  # Too large for the topic, and the error's text is the one part that can give way.
        send(describe(error, 60))


def _one_line(text: str) -> str:
    """An error may quote a record, and neither a terminal's escapes nor a lone surrogate belongs in a log."""
    return "".join(each if each.isprintable() else " " if each.isspace() else ascii(each)[1:-1] for each in text)


def _what_happened(job: Job, operator: Operator, error: BaseException) -> str:
    topic, partition = job.partition
    subject = f"offset {job.record.offset}" if job.record else "a timer or window end"
    text = _one_line(describe(error, 500)).removesuffix(".")
    place = f"topic {topic}, partition {partition}, {subject}, key {show_key(job.key)}"
    return f"Step {operator.name} failed on {place}: {text}."


def _stop(commons: Commons, job: Job, operator: Operator, error: BaseException, advice: str) -> Operator:
    stop = RecordError(
        f"{_what_happened(job, operator, error)} {advice}",
        step=operator.name,
        topic=job.partition.topic,
        partition=job.partition.number,
        offset=job.record.offset if job.record else None,
        key=job.key,
    )
    stop.__cause__ = error.with_traceback(_from_user_code(error.__traceback__))
    commons.fail(stop)
    return SUSPENDED


def _from_user_code(traceback: TracebackType | None) -> TracebackType | None:
    """Drops the frames above the handler's."""
    while traceback:
        module = traceback.tb_frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in ("asyncstreams", "asyncio"):
            break
        traceback = traceback.tb_next
    return traceback
