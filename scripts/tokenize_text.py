"""Turns UTF-8 text files into one token file, to be read with data.format=uint32. prepare_text.py does more."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

if __name__ == "__main__":
    # transformers would import PyTorch if it is installed, which takes seconds and 600 MB.
    sys.modules["torch"] = None  # type: ignore[assignment]

from preparation.input_errors import BadInputError
from preparation.input_files import open_input
from preparation.model_tokenizer import load_tokenizer
from preparation.new_file import new_file
from preparation.table_records import Columns
from preparation.text_tokens import Piece, TextTokenizer, decoded_blocks, text_pieces


def read_pieces(paths: Sequence[Path]) -> Iterator[Piece]:
    for path in paths:
        with open_input(path) as file:
            if file.rows(Columns()) is not None:
                raise BadInputError(f"{path}: holds records, not text; prepare_text.py reads those")
            yield from text_pieces(decoded_blocks(file.stream, path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder that holds tokenizer.json")
    parser.add_argument("output", type=Path, help="must not exist")
    parser.add_argument("texts", type=Path, nargs="+")
    options = parser.parse_args()
    try:
        with new_file(options.output) as partial, partial.open("wb") as file:
            count = 0
            for part in TextTokenizer(load_tokenizer(options.model)).encode(read_pieces(options.texts)):
                part.ids.tofile(file)
                count += len(part.ids)
            if count == 0:
                raise BadInputError(f"{', '.join(map(str, options.texts))}: there is no text")
    except (OSError, BadInputError) as error:
        parser.error(str(error))
    print(f"{options.output}: {count:,} tokens")


if __name__ == "__main__":
    main()
