"""A skip that has yet to find its record takes the key's oldest unfinished one, and a seek changes which that is."""

from asyncstreams._api.errors import UsageError
from asyncstreams._broker.protocol import Broker, Refused
from asyncstreams._cli.daily.seek_plan import Changes
from asyncstreams._environment import wall
from asyncstreams._formats.controls import Skip
from asyncstreams._observe.controls import of_skip
from asyncstreams._plan import Plan
from asyncstreams._topics.controls import Board, ControlsTopic


async def refuse_pending_skips(broker: Broker, plan: Plan, group: str, changes: Changes, outcome: str) -> None:
    topic = ControlsTopic(broker, group, wall)
    try:
        board = await topic.load() if await topic.exists() else Board()
    except Refused:  # An app may run without controls.
        return
    for skip in board.all(Skip):
        if board.taken_by(skip) is None and not board.unanswered(skip).isdisjoint(changes.after):
            control = of_skip(plan, skip, None)
            raise UsageError(
                f"{control.summary} After the seek it could take another record. {outcome}. "
                f"Withdraw it first: {control.undo}"
            )
