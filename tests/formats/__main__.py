"""`python -m tests.formats` rewrites the golden files from today's code. See docs/formats.md for when that is right."""

import asyncio
import json
import shutil
from tempfile import TemporaryDirectory

from tests.formats.samples import GOLDEN, SAMPLES, derived_names, shown
from tests.formats.stored_app import Day
from tests.formats.stored_tables import TablesDay


def save(name, content):
    (GOLDEN / name).write_text(json.dumps(content, indent=1) + "\n")


def save_by_line(name, content):
    """Keeps each record to one line."""

    def text(value, depth):
        if (
            depth == 5
            or not value
            or not isinstance(value, dict | list)
            or (depth == 4 and not isinstance(value[0], list))
        ):
            return json.dumps(value)
        pad = "\n" + " " * (depth + 1)
        if isinstance(value, list):
            return "[" + ",".join(pad + text(item, depth + 1) for item in value) + "]"
        return "{" + ",".join(f"{pad}{json.dumps(key)}: {text(item, depth + 1)}" for key, item in value.items()) + "}"

    (GOLDEN / name).write_text(text(content, 0) + "\n")


async def main():
    shutil.rmtree(GOLDEN, ignore_errors=True)
    GOLDEN.mkdir()
    save("bytes.json", {name: shown(sample.write(sample.value)) for name, sample in SAMPLES.items()})
    save("names.json", derived_names())
    morning = Day(GOLDEN / "state")
    async with morning.harness:
        await morning.morning()
    save_by_line("topics.json", morning.dump())
    with TemporaryDirectory() as state_dir:
        tables = TablesDay(state_dir)
        async with tables.harness:
            await tables.morning()
    save_by_line("tables.json", tables.dump())
    for lock in GOLDEN.rglob("lock"):
        lock.unlink()


if __name__ == "__main__":
    asyncio.run(main())
