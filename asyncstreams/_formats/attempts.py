"""A record's failed attempts, as they are stored with its progress or with its parked queue."""

import msgspec


class Attempts(msgspec.Struct, array_like=True):
    """Those of one item at one step."""

    step: str
    path: bytes
    failures: int
    began: int  # The wall time of the first.
    error: str  # The class of the last error.
    message: str = ""  # Left empty in a commit, which those who may not read the records can see.


class Waiting(msgspec.Struct, array_like=True):
    due: int  # The wall time of the next attempt.
    attempts: list[Attempts]  # The last is at the step that it waits at.

    def without_messages(self) -> "Waiting":
        return Waiting(self.due, [msgspec.structs.replace(each, message="") for each in self.attempts])
