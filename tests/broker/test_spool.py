from random import Random

import pytest

from asyncstreams._broker.spool import Spool


class Digest(bytes):
    """Like the types that some serializers return."""


def some_record(random, largest, kinds):
    key = random.choice((None, b"", random.randbytes(8)))
    value = random.choice((None, random.choice(kinds)(random.randbytes(random.randrange(largest)))))
    headers = random.choice(((), [("trace", b"\xff"), ("é", None), ("trace", b"")]))
    return key, value, random.choice((-1, 0, 2**62 - 1)), headers


def comparable(records):
    return [(key, value, timestamp, list(headers)) for key, value, timestamp, headers in records]


@pytest.mark.parametrize("count", [0, 1, 63, 64, 65, 128, 500])
@pytest.mark.parametrize(("largest", "kinds"), [(20, [bytes]), (1000, [bytes]), (20, [*[bytes] * 30, Digest])])
def test_records_come_back_as_they_went_in_however_they_are_read(count, largest, kinds):
    random = Random(count)
    records = [some_record(random, largest, kinds) for _ in range(count)]
    spool = Spool()
    for record in records:
        spool.append(*record)
    places = random.sample(range(-count, count), 2 * count)

    assert len(spool) == count
    assert comparable(spool) == comparable(records)
    assert comparable(spool[place] for place in places) == comparable(records[place] for place in places)
    assert comparable(spool[60:130]) == comparable(records[60:130])
    for beyond in (count, count + 200, -count - 1):
        with pytest.raises(IndexError):
            spool[beyond]
