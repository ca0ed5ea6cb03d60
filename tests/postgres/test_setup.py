"""Arguments, secrets, and the tables that the library keeps."""

import importlib
import logging
import sys
import traceback
from pathlib import Path

import pytest

from asyncstreams import AsyncStreamsError, UsageError
from asyncstreams.postgres import Database
from tests.postgres.rig import ENTRIES, ONE_SERVER, enter, entries, opened, record

pytestmark = ONE_SERVER

GOLDEN = Path(__file__).parents[1] / "formats" / "postgres-1.sql"
SECRET = "hunter2"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    monkeypatch.delitem(sys.modules, "asyncstreams.postgres")
    with pytest.raises(UsageError, match=r"postgres extra.*pip install"):
        importlib.import_module("asyncstreams.postgres")


@pytest.mark.parametrize(
    "call",
    [
        lambda shop: shop.once(None, name="a"),
        lambda shop: shop.once(enter, name=""),
        lambda shop: shop.once(enter, name="a", keep=0),
        lambda shop: shop.upsert("a.b.c", key="id"),
        lambda shop: shop.upsert("x" * 64, key="id"),
        lambda shop: shop.upsert("a", key=()),
    ],
)
def test_bad_arguments_are_refused_at_once(call):
    with pytest.raises(UsageError):
        call(Database("postgresql://127.0.0.1/shop"))


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://nobody:{secret}@{place}",
        "postgresql://test:{secret}@{place}x",
        "postgresql://test:{secret}@{place}?sslmode=odd",
        "postgresql://{place}?user=nobody&password={secret}",
        "postgresql://{place}?password=a&{secret}",
        "postgresql://test:a@{secret}@{place}",
        "postgresql://test:{secret}/a@{place}",
        "postgresql://test:{secret}#a@{place}",
        "postgresql://test:[{secret}]@{place}",
        "mysql://test:{secret}@{place}",
        "password={secret}",
    ],
)
async def test_no_error_or_log_shows_the_password(server, form, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(AsyncStreamsError) as caught:
        async with opened(Database(form.format(secret=SECRET, place=server.partition("@")[2]))):
            pass
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text


async def test_a_step_without_records_says_so(url, sql):
    async with opened(shop := Database(url)):
        with pytest.raises(UsageError, match=r"records\(\)"):
            await shop.once(enter, name="enter")([1])


async def test_a_role_that_may_not_create_tables_is_told_what_to_run(url, sql, unique):
    await sql.execute(f"CREATE ROLE {unique} LOGIN; GRANT USAGE ON SCHEMA {unique} TO {unique}")
    shop = Database(url.replace("//test@", f"//{unique}@"), schema=unique)
    write = shop.once(lambda connection, _: connection.execute("SELECT"), name="enter")
    with pytest.raises(AsyncStreamsError, match="have another role run") as caught:
        async with opened(shop):
            pass
    await sql.execute(str(caught.value.__cause__).partition("run: ")[2].replace("the_role", unique))
    async with opened(shop):
        await write([record(1, 1)])
    assert await sql.fetchval("SELECT count(*) FROM asyncstreams_ids") == 1


async def test_tables_of_format_1_are_read_and_newer_ones_refused(url, sql):
    await sql.execute(ENTRIES)
    await sql.execute("CREATE TABLE public.golden (id text PRIMARY KEY, cents integer)")
    await sql.execute(GOLDEN.read_text())
    shop = Database(url)
    once, upsert = shop.once(enter, name="enter"), shop.upsert("public.golden", key="id")
    async with opened(shop):
        await once([record(1, 1, id="0123456789abcdef" * 2), record(2, 2)])
        await upsert([record(1, {"cents": 1}, timestamp_ms=9), record(0, {"cents": 0}), record(5, {"cents": 5}, "new")])
    assert await entries(sql) == [2]
    assert dict(await sql.fetch("SELECT * FROM public.golden")) == {"new": 5}
    await sql.execute("COMMENT ON TABLE asyncstreams_ids IS 'asyncstreams format 2'")
    with pytest.raises(AsyncStreamsError, match="Upgrade asyncstreams"):
        async with opened(shop):
            pass
