"""Opens a new HDF5 file for the scripts that prepare data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from new_file import new_file


@contextmanager
def new_hdf5_file(path: Path) -> Iterator[h5py.File]:
    # Many cluster file systems have no locks.
    with new_file(path) as partial, h5py.File(partial, "w", locking=False) as file:
        yield file
