import os

import asyncpg
import pytest

from tests.support.postgres import find_binaries, running_postgres


@pytest.fixture(scope="session")
def server():
    if (binaries := find_binaries()) is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("This test runs real PostgreSQL: install its server, such as Debian's postgresql package.")
    with running_postgres(binaries) as url:
        yield url


@pytest.fixture
def url(server, unique):
    """It leads to the test's own schema, which `sql` makes."""
    return f"{server}?search_path={unique}&application_name={unique}"


@pytest.fixture
async def sql(server, unique):
    connection = await asyncpg.connect(server, server_settings={"search_path": unique})
    await connection.execute(f"CREATE SCHEMA {unique}")
    yield connection
    await connection.close()
