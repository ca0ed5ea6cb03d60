"""Types are read from annotations, beside others that name what is imported only for the type checker."""

import sys
import textwrap
import types

import pytest

from asyncstreams.testing import Harness

APP = """
    from typing import TYPE_CHECKING

    from asyncstreams import Context, Record, Topology

    if TYPE_CHECKING:
        from nowhere import Unknown


    class Steps:
        def forget(self, value: Unknown) -> str | None:
            return None


    def double(record: Record[str, Unknown], ctx: Context[int]) -> None:
        ctx.emit(2 * record.value)


    def parity(value: Unknown) -> str:
        return "odd" if value % 2 else "even"


    topology = Topology("lazy")
    numbers = topology.source("in", value=int)
    numbers.process(double).key_by(parity, name="parity").count(name="n").changes().sink("counts")
    numbers.map(Steps().forget).sink("tombstones")
"""
OPENINGS = {"strings": "from __future__ import annotations"} | ({"lazy": ""} if sys.version_info >= (3, 14) else {})


@pytest.mark.parametrize("opening", OPENINGS.values(), ids=OPENINGS)
async def test_an_annotation_that_cannot_be_resolved_hides_no_other(opening):
    app = types.ModuleType("app")
    exec(opening + textwrap.dedent(APP), vars(app))
    async with Harness(app.topology) as harness:
        await harness.send("in", 3, key="k")
        assert [(record.key, record.value) for record in harness.read("counts")] == [("even", 1)]
        assert [record.value for record in harness.read("tombstones")] == [None]
