"""Writes to PostgreSQL that take effect once, through retries, crashes and workers that freeze."""

from asyncstreams import UsageError as _UsageError

try:
    import asyncpg as _asyncpg  # noqa: F401
except ImportError as _error:
    raise _UsageError(f"This needs the postgres extra ({_error}). Install it with: pip install asyncpg") from _error

from asyncstreams.postgres._database import Database

__all__ = ["Database"]
