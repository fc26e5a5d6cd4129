"""Opens a new HDF5 file for the scripts that prepare data."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py

from preparation.new_file import new_file


def access_properties() -> h5py.h5p.PropFAID:
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_libver_bounds(h5py.h5f.LIBVER_EARLIEST, h5py.h5f.LIBVER_LATEST)
    access.set_file_locking(False, True)  # Many cluster file systems have no locks.
    # HDF5 crashes if a full disk keeps it from emptying a dataset's cache. Without one, the write itself fails.
    access.set_cache(0, 0, 0, 0)
    access.set_sieve_buf_size(0)
    return access


@contextmanager
def new_hdf5_file(path: Path) -> Iterator[h5py.File]:
    with new_file(path) as partial:
        file = h5py.File(h5py.h5f.create(bytes(partial), fapl=access_properties()))
        try:
            yield file
        except BaseException as error:
            with suppress(OSError, RuntimeError):  # The first error is the one to report.
                file.close()
            if isinstance(error, OSError) and error.errno and partial.name in str(error):
                raise OSError(f"{path}: cannot be written: {os.strerror(error.errno)}") from None
            raise
        try:
            file.close()
        except (OSError, RuntimeError) as error:
            raise OSError(f"{path}: cannot be written: {error}") from None
