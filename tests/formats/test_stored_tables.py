"""The golden app of tables: today's code stores the same, and resumes it."""

from tests.formats.samples import load
from tests.formats.stored_tables import TablesDay


def rows(topics):
    """What each partition of a changelog holds once it is compacted."""
    found = {}
    for topic in (topic for topic in topics if topic.endswith(".changelog")):
        for number, log in enumerate(topics[topic]["partitions"]):
            latest = {key: value for _, key, value, *_ in log["records"]}
            found[topic, number] = {key: value for key, value in latest.items() if value is not None}
    return found


async def test_it_writes_the_golden_rows_and_goes_on_from_them_as_an_unbroken_run_does(tmp_path):
    stored = load("tables.json")
    unbroken, resumed = TablesDay(tmp_path / "unbroken"), TablesDay(tmp_path / "resumed", stored)
    async with unbroken.harness:
        await unbroken.morning()
        assert rows(unbroken.dump()) == rows(stored)
        await unbroken.afternoon()
        expected = unbroken.outputs()
    async with resumed.harness:
        await resumed.afternoon()
        assert resumed.outputs() == expected
    assert all(expected.values())
