"""Where a relay keeps the signals that it has taken in, until the aggregator has answered them."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection

from fedshot.protocol.wire import Signals
from fedshot_worker.batches import BATCH_BYTES
from fedshot_worker.storage import (
    checksum_of,
    explained_failures,
    open_database,
    require_sound_pages,
    storage_folder,
)

SCHEMA = (
    """CREATE TABLE waiting_v1 (
        number INTEGER PRIMARY KEY AUTOINCREMENT,  -- never used twice, since relays may share the file
        checksum INTEGER,
        signals BLOB                               -- a SubmitBatchRequest
    )""",
)
ADVICE_ON_DAMAGE = "move it away to go on without the signals in it"


@dataclass(frozen=True)
class Load:
    """Entries that are sent together."""

    numbers: list[int]
    signals: Signals
    damaged: int  # entries, whose signals are not among those


class Spool:
    """The waiting signals of one plan, in numbered entries. Threads and processes may share it."""

    def __init__(self, folder: str | Path | None, plan: int) -> None:
        self.path = storage_folder(folder) / f"spool-{plan:016x}.db"
        self._plan = plan
        self._lock = threading.Lock()  # SQLite's own would make a thread sleep with frames in hand

    def numbers(self) -> list[int]:
        """Of all entries, oldest first."""
        with self._transaction() as connection:
            require_sound_pages(connection)
            return [number for (number,) in connection.execute("SELECT number FROM waiting_v1 ORDER BY 1")]

    def add(self, signals: Signals) -> int:
        """The new entry's number, once it is on disk."""
        content = signals.to_bytes()
        with self._transaction() as connection:
            insert = "INSERT INTO waiting_v1 VALUES (NULL, ?, ?)"
            return connection.execute(insert, [checksum_of(content), content]).lastrowid or 0

    def read(self, numbers: Iterable[int]) -> Load:
        """These entries, until they fill a batch. Another relay may have erased some."""
        query = "SELECT checksum, signals FROM waiting_v1 WHERE number = ?"
        taken, sound, damaged, size = [], [], 0, 0
        with self._transaction() as connection:
            for number in numbers:
                taken.append(number)
                for checksum, content in connection.execute(query, [number]):
                    if checksum == checksum_of(content):
                        sound.append(Signals.from_bytes(content))
                        size += len(content)
                    else:
                        damaged += 1
                if size >= BATCH_BYTES:
                    break
        ids = [worker for signals in sound for worker in signals.ids]
        payloads = b"".join(signals.payloads for signals in sound)
        return Load(taken, Signals(self._plan, sound[0].bits if sound else 0, ids, payloads), damaged)

    def erase(self, numbers: Iterable[int]) -> None:
        with self._transaction() as connection:
            connection.executemany(
                "DELETE FROM waiting_v1 WHERE number = ?", [[number] for number in numbers]
            )

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with (
            self._lock,
            explained_failures(self.path, ADVICE_ON_DAMAGE),
            closing(open_database(self.path, SCHEMA)) as connection,
            connection,
        ):
            connection.executescript("PRAGMA secure_delete = ON; BEGIN IMMEDIATE")
            yield connection
