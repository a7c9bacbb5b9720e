"""Keeps two runs from writing one folder. The system frees the lock when its process dies."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK = ".lock"


class FolderError(ValueError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"the folder '{path}' {problem}; choose another with output_dir=DIR")


class FolderBusy(FolderError):
    pass


@contextmanager
def locked(folder: Path, shared: bool = False, wait_seconds: float = 0) -> Iterator[None]:
    """Locks a folder, which it creates, and removes again if it stays empty.

    The parts of a split run share the lock of their parent folder, which keeps out a whole run and
    the merge. filelock has no shared `flock`, so this uses `fcntl` itself.
    """
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        descriptor = _acquire(folder, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, wait_seconds)
    except BlockingIOError:
        raise FolderBusy(folder, "is being written by another run") from None
    except OSError as error:
        raise FolderError(folder, f"cannot be written ({error.strerror})") from None
    try:
        yield
    finally:
        with suppress(OSError):
            # Only the last holder gets an exclusive lock here, and so removes the file.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (folder / LOCK).unlink()
        os.close(descriptor)
        with suppress(OSError):
            for path in created:
                path.rmdir()


def _acquire(folder: Path, mode: int, wait_seconds: float) -> int:
    deadline = time.monotonic() + wait_seconds
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        # NFS locks only files that are open for writing, and so not the folder itself.
        descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.05)
            continue
        except OSError:
            return descriptor  # Some network file systems have no locks.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), (folder / LOCK).stat()):
                return descriptor
        os.close(descriptor)  # Its last holder removed the file meanwhile, so try a new one.
