"""A state's SQLite file: who may write it, its transactions, and the erasure of what was deleted."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from espalier.base.errors import EspalierError, InputError
from espalier.base.files import PathLike
from espalier.online.log import tables

_BUSY_MILLISECONDS = 5000


class StateInUse(InputError):
    """Another learner has the state open."""

    def __init__(self, path: Path, address: str) -> None:
        super().__init__(f"Another learner has {path} open. Close it, or ask it over HTTP.")
        self.address = address
        """Where it serves, if it does."""


class Database:
    """A file of format 1 is read through a migrated copy in memory, and is itself migrated when written."""

    def __init__(self, path: PathLike, *, writable: bool = True, must_exist: bool = False) -> None:
        self.path, self._lock = Path(path).expanduser().resolve(), threading.RLock()
        self._unmigrated: sqlite3.Connection | None = None
        if (must_exist or not writable) and not self.path.exists():
            raise InputError(f"There is no state {self.path}. Check the path.")
        self._claim = self._claimed() if writable else None
        try:
            if writable:
                os.close(os.open(self.path, os.O_CREAT, 0o600))  # SQLite gives its other files the same mode
            self._db = _connected(f"{self.path.as_uri()}?mode={'rwc' if writable else 'ro'}")
            self._prepare()
        except (InputError, OSError, sqlite3.Error) as error:
            self.close()
            raise InputError(f"{path} is not a learner's state ({error}). Name another file.") from None

    def close(self) -> None:
        with self._lock:
            for held in filter(None, (getattr(self, "_db", None), self._unmigrated, self._claim)):
                held.close()

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._guarded(), _transaction(self._db):
            yield self._db

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self._guarded():
            if self._unmigrated is not None:
                with _transaction(self._unmigrated):
                    tables.migrate(self._unmigrated)
                self._db.close()
                self._db, self._unmigrated = self._unmigrated, None
            with _transaction(self._db):
                yield self._db

    def vacuum(self) -> bool:
        """Write the file anew and empty its journal. False if another program is reading an older version."""
        with self._guarded():
            self._db.execute("PRAGMA busy_timeout = 100")  # decisions wait meanwhile
            try:
                if self._checkpoint():
                    self._db.execute("VACUUM")
                    return self._checkpoint()
                return False
            finally:
                self._db.execute(f"PRAGMA busy_timeout = {_BUSY_MILLISECONDS}")

    def _checkpoint(self) -> bool:
        return not self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            raise EspalierError(f"{self.path} failed ({error}). What it held before is kept.") from error

    def _claimed(self) -> TextIO:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            file = (lock := _lock_of(self.path)).open("a")
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path} cannot be written ({error}). Name another file.") from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise StateInUse(self.path, lock.read_text().strip()) from None
        file.truncate(0)
        return file

    def _prepare(self) -> None:
        def value(query: str) -> Any:
            return self._db.execute(query).fetchone()[0]

        if self._claim and not value("SELECT count(*) FROM sqlite_master"):
            self._db.execute("PRAGMA journal_mode = WAL")
            with _transaction(self._db):
                tables.create(self._db)
        if value("PRAGMA application_id") != tables.APPLICATION:
            raise InputError("it holds something else")
        if value("PRAGMA user_version") > tables.FORMAT:
            raise InputError("a newer Espalier wrote it, and is needed to read it")
        # No text is to reach a temporary file, or to stay in the pages that it leaves.
        self._db.executescript("PRAGMA synchronous = FULL; PRAGMA temp_store = 2; PRAGMA secure_delete = 1")
        if self._claim:
            # Each commit is copied from the -wal file at once, so the state is whole without it.
            self._db.executescript("PRAGMA wal_autocheckpoint = 1; PRAGMA wal_checkpoint;")
            for path in (Path(f"{self.path}{ending}") for ending in ("", "-wal", "-shm")):
                with suppress(OSError):  # it may be another user's
                    if path.stat().st_mode & 0o007:
                        path.chmod(0o600)
        if value("PRAGMA user_version") < tables.FORMAT:
            self._unmigrated, self._db = self._db, _connected(":memory:")
            self._unmigrated.backup(self._db)
            if value("PRAGMA user_version") < tables.FORMAT:  # a learner may have opened it meanwhile
                with _transaction(self._db):
                    tables.migrate(self._db)


def announce(path: PathLike, address: str) -> None:
    """So that a command which finds the state in use can ask the service that has it open."""
    _lock_of(Path(path).expanduser().resolve()).write_text(address)


def _lock_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


def _connected(address: str) -> sqlite3.Connection:
    seconds = _BUSY_MILLISECONDS / 1000
    db = sqlite3.connect(address, seconds, isolation_level=None, uri=True, check_same_thread=False)
    db.row_factory = sqlite3.Row
    return db


@contextmanager
def _transaction(db: sqlite3.Connection) -> Iterator[None]:
    """One within another is part of that."""
    if db.in_transaction:
        yield
        return
    db.execute("BEGIN")
    with db:
        yield
