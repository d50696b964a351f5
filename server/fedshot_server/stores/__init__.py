"""Where an aggregator keeps a study: a SQLite file, or a PostgreSQL database that replicas share."""

import re
from pathlib import Path

from fedshot.errors import FedshotError, InputError
from fedshot_server.stores.base import Store, StoreError
from fedshot_server.stores.sqlite import SqliteStore

__all__ = ["Store", "StoreError", "open_store"]

POSTGRES_URL = re.compile(r"postgres(ql)?://")
POSTGRES_KEYWORD = re.compile(
    r"(^|[\s;])(host|hostaddr|port|dbname|user|password|passfile|service)\s*=", re.IGNORECASE
)
# Taken for a file's name, a mistyped URL would show its password to whoever lists the folder.
MISTYPED_URL = re.compile(r"://|^\W*postgres(ql)?:|^[^/\\]*:[^\\].*@", re.IGNORECASE)


def open_store(state: str | Path, *, serving: bool = True) -> Store:
    """A store that is not `serving` is only read, so it may be one that an aggregator has open."""
    text = str(state)
    if POSTGRES_URL.match(text) or POSTGRES_KEYWORD.search(text):
        try:
            from fedshot_server.stores.postgres import PostgresStore
        except ImportError:  # also raised by a psycopg that finds no libpq
            raise FedshotError("a PostgreSQL state needs psycopg: pip install 'psycopg[binary]'") from None
        return PostgresStore(text, serving)
    if MISTYPED_URL.search(text):
        raise InputError("the state must be a file's path, a postgresql:// URL or `host=... dbname=...`")
    return SqliteStore(Path(state), serving)
