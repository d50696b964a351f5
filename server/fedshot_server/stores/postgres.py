"""A study in a PostgreSQL schema, for any number of replicas.

Nothing is kept in the session: behind a pooler, each transaction may get another one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from fedshot.errors import InputError
from fedshot_server.stores.base import Busy, Store, StoreError

# Notice a vanished server in seconds. The URL may override these.
CONNECTION = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 15_000,
}
# Not to_regclass: its cache may miss a table that another replica made while this one waited for the lock.
STUDY_SCHEMA = (
    "SELECT relnamespace FROM pg_class WHERE relname = 'fedshot_study' AND pg_table_is_visible(oid)"
)
NEW_SCHEMA = "SELECT oid FROM pg_namespace WHERE nspname = current_schema()"
# Commits wait for the disk, whatever the server's default. A vanished replica gives up the lock, and nobody
# waits long for it. Each schema has its own, so that one study cannot hold up another.
BEGIN_WRITING = f"""
    SELECT current_setting('transaction_read_only') = 'on',
        CASE current_setting('synchronous_commit') WHEN 'off'
            THEN set_config('synchronous_commit', 'on', true) END,
        set_config('idle_in_transaction_session_timeout', '20s', true),
        set_config('lock_timeout', '5s', true),
        pg_advisory_xact_lock(hashtext('fedshot'), coalesce(({STUDY_SCHEMA}), ({NEW_SCHEMA}))::integer)::text
"""
# The lock comes before the snapshot, in which a table that was truncated later would look empty.
BEGIN_READING = "LOCK TABLE fedshot_study, fedshot_signals IN ACCESS SHARE MODE"


class PostgresStore(Store):
    name = "the PostgreSQL database"

    def __init__(self, url: str, serving: bool) -> None:
        try:
            parts = conninfo_to_dict(url)
        except psycopg.Error:  # its message would quote the password
            raise InputError("the state is not a valid PostgreSQL URL or connection string") from None
        # The rest of a password or of the string, which errors would quote as the host.
        if "@" in str(parts.get("host")):
            raise InputError("write an @ in the PostgreSQL password as %40")
        if any("=" in str(parts.get(key)) for key in ("host", "hostaddr", "port", "dbname", "user")):
            raise InputError("write the PostgreSQL state as KEY=VALUE pairs, with spaces between them")
        of_several_hosts = {"target_session_attrs": "read-write" if serving else "any"}
        self._settings = make_conninfo("", **{**CONNECTION, **of_several_hosts, **parts})
        self._serving = serving
        self._connection: psycopg.Connection[Any] | None = None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self._connection = self._connection or self._connect()
            with self._connection.transaction():
                self._begin()
                yield
        except psycopg.errors.LockNotAvailable:
            raise Busy(f"another program, such as a backup, holds a lock in {self.name}") from None
        except psycopg.Error as error:
            self.close()
            reason = str(error).partition("\n")[0]  # later lines may quote a row
            raise StoreError(f"cannot use {self.name}: {reason}") from None

    def run(self, statement: str, *values: object) -> list[Any]:
        assert self._connection is not None
        cursor = self._connection.execute(statement.replace("?", "%s"), values, binary=True)
        return cursor.fetchall() if cursor.description else []

    def exists(self) -> bool:
        return bool(self.run(STUDY_SCHEMA))

    def reserve(self, tables: Sequence[str]) -> None:
        # TRUNCATE by itself would wait for as long as a pg_dump runs, and all replicas would wait for it.
        self.run(f"LOCK TABLE {', '.join(tables)} NOWAIT")

    def empty(self, table: str) -> None:
        self.run(f"TRUNCATE {table}")

    def wipe_log(self) -> None:
        """The server's log is beyond a client's reach."""

    def start_serving(self) -> None:
        """Each transaction makes its own settings."""

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self) -> psycopg.Connection[Any]:
        connection = psycopg.connect(self._settings, autocommit=True, prepare_threshold=None)
        levels = psycopg.IsolationLevel
        connection.isolation_level = levels.READ_COMMITTED if self._serving else levels.REPEATABLE_READ
        return connection

    def _begin(self) -> None:
        if self._serving:
            [(read_only, *_)] = self.run(BEGIN_WRITING)
            if read_only:  # a pooler or a proxy can swap the server under an open connection
                raise psycopg.OperationalError("it is a standby, or read-only")
        else:
            try:
                self.run(BEGIN_READING)
            except psycopg.errors.UndefinedTable:
                raise InputError(f"{self.name} holds no study") from None
