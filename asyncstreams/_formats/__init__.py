"""Every stored byte and internal name. `docs/formats.md` describes them, and golden files pin them."""

from asyncstreams._api.errors import AsyncStreamsError


class Unreadable(AsyncStreamsError):
    """Stored bytes are damaged, or were written by a newer release."""


def check_version(found: object, known: int, what: str) -> None:
    if found != known:
        raise Unreadable(
            f"{what} has format version {found}, and this release reads version {known}. "
            "It is damaged or was written by a newer release of asyncstreams: run that one."
        )
