"""Writes Fashion-MNIST (Zalando Research, MIT licence) as train.h5 and test.h5.

/inputs is uint8 [N, 1, 28, 28], and /targets holds the class numbers, 0 to 9.
--rgb and --scale make pictures that suit a network trained on photographs.
"""

import argparse
import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from preparation.hdf5_output import new_hdf5_file

UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    """An IDX file: its type, its rank, a big-endian size for each axis, and then the values."""
    try:
        contents = gzip.decompress(path.read_bytes())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from None
    header = 4 + 4 * dimensions
    if len(contents) < header or not contents.startswith(UNSIGNED_BYTES + bytes([dimensions])):
        raise ValueError(f"{path}: is not an IDX file of bytes with {dimensions} axes")
    shape = struct.unpack(f">{dimensions}I", contents[4:header])
    if len(contents) - header != math.prod(shape):
        raise ValueError(f"{path}: has {len(contents) - header} values, but its header gives the shape {shape}")
    return np.frombuffer(contents, np.uint8, offset=header).reshape(shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the two files")
    parser.add_argument(
        "--source",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="a folder with the four *-ubyte.gz files (default: %(default)s)",
    )
    parser.add_argument("--rgb", action="store_true", help="write three equal channels")
    parser.add_argument("--scale", type=int, default=1, help="repeat each pixel so many times along each side")
    parser.add_argument("--train", type=int, help="keep only the first so many pictures for training")
    options = parser.parse_args()
    if not 1 <= options.scale <= 8 or (options.train is not None and options.train < 1):
        parser.error("--scale must be from 1 to 8, and --train at least 1")
    if not options.source.is_dir():
        parser.error(f"{options.source} does not exist; install Debian's dataset-fashion-mnist, or give --source")
    try:
        for name, prefix in {"train.h5": "train", "test.h5": "t10k"}.items():
            images = read_idx(options.source / f"{prefix}-images-idx3-ubyte.gz", 3)
            labels = read_idx(options.source / f"{prefix}-labels-idx1-ubyte.gz", 1)
            if len(images) != len(labels):
                parser.error(f"{options.source}: {prefix} has {len(images)} images but {len(labels)} labels")
            if prefix == "train":
                images, labels = images[: options.train], labels[: options.train]
            images = images.repeat(options.scale, 1).repeat(options.scale, 2)
            with new_hdf5_file(options.folder / name) as file:
                file["inputs"] = images[:, np.newaxis].repeat(3 if options.rgb else 1, 1)
                file["targets"] = labels
            print(f"{options.folder / name}: {len(images):,} images")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
