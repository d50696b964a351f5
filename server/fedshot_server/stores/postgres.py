"""A study in a PostgreSQL schema, for any number of replicas."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from fedshot.errors import InputError
from fedshot_server.stores.base import Store, StoreError

LOCK = int.from_bytes(b"fedshot")

# Notice a vanished server in seconds. The URL may override these.
CONNECTION = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 15_000,
}
# Commits wait for the disk, whatever the server's default, and a vanished replica gives up the lock.
SESSION = """
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
    SET default_transaction_isolation = 'read committed';
    SET idle_in_transaction_session_timeout = '20s'
"""


class PostgresStore(Store):
    EMPTY_SIGNALS = "TRUNCATE fedshot_signals"
    name = "the PostgreSQL database"

    def __init__(self, url: str) -> None:
        try:
            parts = conninfo_to_dict(url)
        except psycopg.Error:  # its message would quote the password
            raise InputError("the state is not a valid PostgreSQL URL") from None
        if "@" in str(parts.get("host")):  # the end of a password, which errors would quote as the host
            raise InputError("write an @ in the PostgreSQL password as %40")
        self._settings = make_conninfo("", **{**CONNECTION, **parts})
        self._connection: psycopg.Connection[Any] | None = None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            if self._connection is None:
                self._connection = psycopg.connect(self._settings, autocommit=True)
                self._connection.execute(SESSION)
            with self._connection.transaction():
                self._run("SELECT pg_advisory_xact_lock(?)", LOCK)
                yield
        except psycopg.Error as error:
            self.close()
            reason = str(error).partition("\n")[0]  # later lines may quote a row
            raise StoreError(f"cannot use {self.name}: {reason}") from None

    def exists(self) -> bool:
        return bool(self._run("SELECT to_regclass('fedshot_study')")[0][0])

    def scrub(self) -> None:
        """TRUNCATE has removed the table's files. The server's own log is beyond a client's reach."""

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _run(self, statement: str, *values: object) -> list[Any]:
        assert self._connection is not None
        cursor = self._connection.execute(statement.replace("?", "%s"), values, binary=True)
        return cursor.fetchall() if cursor.description else []
