"""What is public stays public for good, so nothing may join it or leave it unnoticed."""

import difflib
import inspect

import pytest

from asyncstreams import Context, Record
from asyncstreams._api.context import KeyValue
from tests.api.surface import SNAPSHOT, is_ours, members, public, public_modules, surface

ADVICE = """
The public API differs from tests/api/public_api.txt.

A line with - is gone or has changed, which can break programs that were written against a release: put it back.
A line with + is new and can never be taken away: give it a leading underscore unless users need it.
If you mean the change, document it, run `python -m tests.api.surface`, and commit the file.

"""


async def test_the_public_api_is_the_one_on_file():
    pinned, found = SNAPSHOT.read_text().splitlines(), (await surface()).splitlines()
    if difference := list(difflib.unified_diff(pinned, found, "on file", "in the code", lineterm="")):
        pytest.fail(ADVICE + "\n".join(difference), pytrace=False)


@pytest.mark.parametrize("module", public_modules(), ids=lambda module: module.__name__)
def test_a_public_module_holds_only_what_it_exports(module):
    held = public(name for name, found in vars(module).items() if found not in public_modules())
    assert set(held) <= set(module.__all__)


@pytest.mark.parametrize("kind", [Context, KeyValue, Record])
def test_what_a_handler_is_given_has_only_the_members_of_its_public_class(kind):
    given = list(filter(is_ours, kind.__subclasses__()))
    assert given and not any(map(inspect.isabstract, given))
    assert {each.__name__: members(each) for each in given} == {each.__name__: members(kind) for each in given}
