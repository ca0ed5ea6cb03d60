"""The release's own code reads what a present worker says in a rebalance."""

from types import ModuleType

import pytest

from asyncstreams._formats import membership
from tests.formats.samples import load, raw
from tests.upgrade.release import released_file


@pytest.mark.parametrize(
    ("name", "plain", "reader"),
    [
        ("offer with holdings", "offer", "decode_offer"),
        ("offer with queries", "offer", "decode_offer"),
        ("terms with moves", "terms", "decode_terms"),
        ("terms with queries", "terms", "decode_terms"),
    ],
)
def test_the_release_reads_all_that_it_knows_of(name, plain, reader):
    released = ModuleType("released")
    exec(released_file("asyncstreams/_formats/membership.py"), vars(released))
    golden = load("bytes.json")
    assert membership.encode(getattr(released, reader)(raw(golden[name]))) == raw(golden[plain])
