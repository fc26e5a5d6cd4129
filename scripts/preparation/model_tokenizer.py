"""Loads a model folder's tokenizer with transformers."""

import json
import os
import sys
from pathlib import Path

from preparation.input_errors import BadInputError

# Importing transformers already prints advice, such as to install PyTorch.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

try:
    from transformers import AutoTokenizer, TokenizersBackend
except ImportError as missing:
    print(f"error: {missing}; pip install 'transformers>=5' jinja2 (PyTorch is not needed)", file=sys.stderr)
    sys.exit(2)

__all__ = ["TokenizersBackend", "end_of_text", "load_tokenizer"]


def load_tokenizer(folder: Path, chat_template: Path | None = None) -> TokenizersBackend:
    # transformers would look up any other name on the hub, or make an empty tokenizer from config.json alone.
    if not (folder / "tokenizer.json").is_file():
        raise BadInputError(f"{folder}/tokenizer.json does not exist; name a model's folder that holds tokenizer.json")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder.resolve(), local_files_only=True, trust_remote_code=False)
        # Without this file the class is a guess from the model's type, and a wrong one adds tokens of its own.
        if type(tokenizer) is not TokenizersBackend and not (folder / "tokenizer_config.json").exists():
            bare = TokenizersBackend.from_pretrained(folder.resolve(), local_files_only=True)
            tokenizer = bare if len(bare) < len(tokenizer) else tokenizer
    except Exception as error:  # The libraries raise nothing narrower.
        raise BadInputError(f"{folder}: transformers cannot load its tokenizer: {error}") from None
    if not isinstance(tokenizer, TokenizersBackend):
        raise BadInputError(f"{folder}: its tokenizer, {type(tokenizer).__name__}, does not use tokenizer.json")
    if chat_template:
        try:
            tokenizer.chat_template = chat_template.read_text(encoding="utf-8-sig")
        except UnicodeError as error:
            raise BadInputError(f"{chat_template}: is not UTF-8: {error}") from None
        if not tokenizer.chat_template.strip():
            raise BadInputError(f"{chat_template}: is empty; it must hold a Jinja template")
    # Otherwise a template's {{ eos_token }} would be nothing.
    if tokenizer.eos_token is None and (end := end_of_text(folder, tokenizer)) in tokenizer.added_tokens_decoder:
        tokenizer.eos_token = tokenizer.added_tokens_decoder[end].content
    return tokenizer


def end_of_text(folder: Path, tokenizer: TokenizersBackend) -> int | None:
    """A folder without tokenizer_config.json may name it only in config.json."""
    found = tokenizer.eos_token_id
    if found is None and (folder / "config.json").is_file():
        found = json.loads((folder / "config.json").read_bytes()).get("eos_token_id")
    first = found[0] if isinstance(found, list) and found else found
    return first if isinstance(first, int) and 0 <= first < len(tokenizer) else None
