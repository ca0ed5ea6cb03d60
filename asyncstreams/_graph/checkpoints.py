"""What `checkpoint=True` makes of a step, and which steps cannot have it."""

from collections.abc import Callable
from typing import Any

from asyncstreams._api.errors import UsageError
from asyncstreams._calls import results
from asyncstreams._calls.checkpoints import HandlerCheckpoints
from asyncstreams._calls.policies import Policy
from asyncstreams._core.job import Operator
from asyncstreams._graph import hints
from asyncstreams._graph.placement import follows_totals
from asyncstreams._operators.checkpointed import Recall, split_step
from asyncstreams._operators.context import OperatorContext
from asyncstreams._plan import UNKNOWN

Build = Callable[[OperatorContext], Any]


def checkpointed(
    kind: str, name: str, function: Any, policy: Policy, build: Build, result: Any
) -> Callable[[OperatorContext], Operator]:
    """`result` is the type of what the function gives for one item, or of each value if it gives many."""
    if kind == "process":
        if policy.run_in:
            raise UsageError(
                f"Step {name} has run_in, where a handler cannot await ctx.checkpoint. Make the handler async, or "
                "move the call to a map, which can have both options."
            )
        return lambda context: _allow_in_handler(context, build)
    build_recall = _recalling(kind, name, function, build, result)

    def build_placed(context: OperatorContext) -> Operator:
        recall = build_recall(context)
        recall.compares_values = follows_totals(context.stage.nodes, context.node)
        return recall

    return build_placed


def _recalling(kind: str, name: str, function: Any, build: Build, result: Any) -> Callable[[OperatorContext], Recall]:
    if kind in ("filter", "for_each"):
        return lambda context: split_step(context, build, results.TRUTH if kind == "filter" else results.NOTHING)
    if kind == "map_batch" and hints.returned(function) is type(None):
        return lambda context: Recall(build(context), results.NOTHING, None, True)
    if result is UNKNOWN:
        raise UsageError(f"The result of step {name} is stored, so its type must be known. Annotate what it returns.")

    def build_around(context: OperatorContext) -> Recall:
        codec = results.result_codec(result, context.settings.group, name)
        if kind in ("map", "map_batch", "gather"):
            return Recall(build(context), codec)
        return split_step(context, build, results.list_of(codec) if kind == "flat_map" else codec)

    return build_around


def _allow_in_handler(context: OperatorContext, build: Build) -> Operator:
    process = build(context)
    for step in filter(None, (process, process.on_timer)):
        step.checkpoints = HandlerCheckpoints(context.settings.group, step, _returned)
    found: Operator = process
    return found


def _returned(function: Any, label: object) -> Any:
    if (annotation := hints.returned(function)) is UNKNOWN:
        raise UsageError(
            f"{label} is stored, so its type must be known. Annotate what {hints.name_of(function, 'the lambda')} "
            "returns with a type from the top of a module, or call it from a function that says so."
        )
    return annotation
