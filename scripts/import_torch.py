"""Turns a torch.export archive into a folder that model.init_from takes.

Export the module in training mode, with a batch of two or more as the first dim of its input:

    torch.export.save(torch.export.export(model.train(), (example,)), "model.pt2")

The layers are compared with the module before anything is written. Loading an archive can run code that it holds, so
import only archives that you trust. docs/reference/importing.md has the details.
"""

import argparse
import signal
import sys
from pathlib import Path

from importer.errors import RefusedError


def import_archive(path: Path, folder: Path) -> list[str]:
    """Writes the folder, and gives the lines that sum it up."""
    # PyTorch takes seconds to load, which --help should not wait for.
    from importer.archive import load_archive
    from importer.comparison import compare
    from importer.folder import check_destination, write_folder
    from importer.listing import list_layers
    from importer.walk import walk_graph

    check_destination(folder)
    archive = load_archive(path)
    network = list_layers(archive, walk_graph(archive))
    comparison = compare(archive, network)
    write_folder(folder, archive, network)
    description = network.description
    parameters = sum(entry.tensor.numel() for entry in network.stored.values() if entry.parameter)
    return [
        *(f"note: {note}" for note in network.notes),
        str(comparison),
        f"{folder}: {len(description.layers):,} layer{'s' * (len(description.layers) > 1)} with {parameters:,} "
        f"parameters, from {description.input_shape} to {description.target_shape}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", metavar="MODEL.pt2", type=Path, help="written by torch.export.save")
    parser.add_argument("folder", metavar="DIR", type=Path, help="new, empty, or an earlier import that is replaced")
    options = parser.parse_args()
    # A batch system or a closed terminal ends a job with these, which would skip the clean-up.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        summary = import_archive(options.archive, options.folder)
    except ModuleNotFoundError as error:
        parser.exit(2, f"error: this script needs the Python package {error.name}\n")
    except (OSError, RefusedError) as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "interrupted; nothing was written\n")
    print(*summary, sep="\n")


if __name__ == "__main__":
    main()
