"""Atomic file writes: the output goes to a temporary file, which replaces the target only on success.

The writer holds a lock for as long as its temporary file exists, so an unlocked one was left by a killed process.
"""

import os
import shutil
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PathLike = str | os.PathLike[str]


def _lock_file(file: IO[bytes]) -> None:
    """Lock `file` exclusively, or raise OSError if it is already locked.

    Windows needs no lock, because it does not delete a file that is open.
    """
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _get_temporary_prefix(target: Path) -> str:
    return f".calibrant-{zlib.crc32(os.fsencode(target.name)):08x}-"


def _get_temporary_path(lock_path: Path, target: Path) -> Path:
    return lock_path.with_suffix(f".new{target.suffix}")


def remove_abandoned_files(path: PathLike) -> None:
    """Delete the temporary files that a process left when it was killed while writing `path`."""
    target = Path(path).resolve()
    for lock_path in target.parent.glob(f"{_get_temporary_prefix(target)}*.lock"):
        with suppress(OSError):
            with lock_path.open("rb") as lock:
                _lock_file(lock)
            lock_path.unlink()
            _get_temporary_path(lock_path, target).unlink()


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the `with` block exits without an exception."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the directory {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is not a regular file.")
    remove_abandoned_files(target)
    # The lock file is separate, because writers such as HDF5 lock their output file themselves.
    lock_path = target.with_name(f"{_get_temporary_prefix(target)}{uuid.uuid4().hex}.lock")
    temporary_path = _get_temporary_path(lock_path, target)
    try:
        with lock_path.open("wb") as lock:
            with suppress(OSError):  # If the file system has no locks, `remove_abandoned_files` deletes nothing.
                _lock_file(lock)
            yield temporary_path
            if target.exists():
                shutil.copymode(target, temporary_path)
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
        lock_path.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write `text` to `path` atomically, encoded as UTF-8."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
