"""Where an aggregator keeps a study: a SQLite file, or a PostgreSQL database that replicas share."""

from pathlib import Path

from fedshot.errors import FedshotError, InputError
from fedshot_server.stores.base import Store, StoreError
from fedshot_server.stores.sqlite import SqliteStore

__all__ = ["Store", "StoreError", "open_store"]


def open_store(state: str | Path, *, serving: bool = True) -> Store:
    """A store that is not `serving` is only read, so it may be one that an aggregator has open."""
    scheme, is_url, _ = str(state).partition("://")
    if not is_url:
        return SqliteStore(Path(state), serving)
    if scheme not in ("postgresql", "postgres"):
        raise InputError("the state must be a file's path or a postgresql:// URL")
    try:
        from fedshot_server.stores.postgres import PostgresStore
    except ImportError:  # also raised by a psycopg that finds no libpq
        raise FedshotError("a PostgreSQL state needs psycopg: pip install 'psycopg[binary]'") from None
    return PostgresStore(str(state))
