"""How the scripts that prepare data write a file: whole or not at all, and never over another."""

import os
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(f"{path} exists; remove it, or name another output")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Gives a temporary name to write to, which becomes `path` only if the block ends well."""
    refuse_existing(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # A batch system or a closed terminal ends a job with these, which would skip the clean-up.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    partial.touch(exist_ok=False)
    try:
        yield partial
        try:
            os.link(partial, path)  # Unlike renaming, this fails if another job has taken the name meanwhile.
        except OSError:
            refuse_existing(path)
            partial.rename(path)  # The file system has no hard links.
    finally:
        partial.unlink(missing_ok=True)
