"""What a command checks before it does something that cannot be undone."""

import sys

from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams._broker.protocol import Broker
from asyncstreams._config.settings import Settings
from asyncstreams._observe.text import counted


def ask(command: str, otherwise: str) -> None:
    """Returns if the answer is yes. `otherwise` is a clause such as "Nothing was deleted"."""
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline() if sys.stdin else ""):
        print(file=sys.stderr)
        raise UsageError(f"{otherwise}, since nobody answered. To {command} from a script, add --yes.")
    if answer.strip().lower() not in ("y", "yes"):
        raise AsyncStreamsError(f"{otherwise}.")


async def refuse_while_running(broker: Broker, settings: Settings, otherwise: str) -> None:
    if members := await broker.group_members():
        raise AsyncStreamsError(
            f"{settings.group} is running, with {counted(members, 'worker')}. Stop it first. A worker that was killed, "
            f"or has an instance_id, counts for {settings.session_timeout:g} s more. {otherwise}."
        )
