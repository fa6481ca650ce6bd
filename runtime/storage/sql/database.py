"""What differs between SQL databases."""

from abc import ABC, abstractmethod

from sqlalchemy import ColumnElement, Connection, Engine

from runtime.values.errors import StorageError


class Database(ABC):
    # Safe to show: it holds no password.
    name: str
    engine: Engine
    # The database's clock, in seconds since the Unix epoch.
    clock: ColumnElement[float]

    @abstractmethod
    def prepare(self, connection: Connection) -> None:
        """Set the database up, once it is known not to come from a newer version."""

    @abstractmethod
    def begin(self, connection: Connection) -> None:
        """Begin a transaction that will write."""

    @abstractmethod
    def explain(self, error: BaseException) -> StorageError:
        """Name the cause of a driver's error, and the mend."""
