"""What a study needs of a database: durable transactions, and a way to erase for good."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from fedshot.errors import FedshotError, InputError


class StoreError(FedshotError):
    """The state cannot be read or written just now. The transaction may or may not have been committed."""


class Busy(StoreError):
    """Another program, such as a backup, is in the way."""


class Damaged(StoreError, InputError):
    """What is stored is not what was written."""

    def __init__(self, store: str, problem: str) -> None:
        super().__init__(f"{store} is damaged: {problem}; restore it from a backup")


class Store(ABC):
    """For one thread at a time."""

    name: str  # for messages; never holds a password

    @abstractmethod
    def transaction(self) -> AbstractContextManager[None]:
        """Runs alone among all replicas, and is on disk when it ends. Raises StoreError otherwise.

        In a store that is only read, it sees one moment of the state, and keeps no replica waiting.
        """

    @abstractmethod
    def run(self, statement: str, *values: object) -> list[Any]:
        """In a transaction: the rows of a statement with `?` for each value."""

    @abstractmethod
    def exists(self) -> bool:
        """In a transaction: whether a study is stored."""

    @abstractmethod
    def reserve(self, tables: Sequence[str]) -> None:
        """In a transaction: make sure that `empty` need not wait for these tables, or raise Busy."""

    @abstractmethod
    def empty(self, table: str) -> None:
        """In a transaction: free all of a table's space, with the remains of old rows."""

    @abstractmethod
    def wipe_log(self) -> None:
        """Remove old pages from the database's own log, where that is in reach. May be Busy."""

    @abstractmethod
    def start_serving(self) -> None:
        """Called once, when the store is known to hold the study."""

    @abstractmethod
    def close(self) -> None: ...
