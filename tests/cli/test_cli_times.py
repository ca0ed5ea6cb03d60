"""Times on the command line."""

import time

import pytest

from asyncstreams import UsageError
from asyncstreams._cli.times import moment, stretch

NINE = 1_896_080_400_000  # 2030-01-31T09:00Z


@pytest.fixture(autouse=True)
def berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    "text", ["2030-01-31T09:00Z", "2030-01-31 09:00:00 UTC", "2030-01-31T04:00-05:00", " 2030-01-31T10:00 "]
)
def test_an_instant_has_many_spellings(text):
    assert moment(text, "--to") == NINE


def test_an_age_counts_back_from_now_but_not_past_the_start():
    assert moment("1.5h", "--to") == pytest.approx(time.time() * 1000 - 5_400_000, abs=60_000)
    assert moment("99999d", "--to") == moment("1969-12-31T23:59:59.999Z", "--to") == moment("start", "--to")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("01/02/2030", "day and month could be in either order"),
        ("09:00", "no date"),
        ("1896080400", "As epoch seconds it is 2030-01-31T09:00:00.000Z"),
        ("1701011012345", "As epoch milliseconds it is 2023-11-26"),
        ("15", "no unit"),
        ("3M", "minutes or months"),
        ("2030-01-31 09:00 CST", "several zones"),
        ("2030-10-27T02:30", r"comes twice.*02:30:00\+02:00 or .*02:30:00\+01:00"),
        ("2030-03-31T02:30", "does not exist in local time"),
    ],
)
def test_an_ambiguous_time_is_refused_with_its_cause(text, cause):
    with pytest.raises(UsageError, match=f"--to .*{cause}"):
        moment(text, "--to")


def test_a_stretch_must_run_forward():
    with pytest.raises(UsageError, match="not before --to"):
        stretch("1h", "2h")
