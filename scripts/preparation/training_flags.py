"""Reads the keys by which data sets exempt a message or a record from training."""

import json
from collections.abc import Mapping
from typing import Any

from preparation.input_errors import BadRecordError

# Each key, with the value that means "train on this".
MESSAGE_FLAGS = dict.fromkeys(("weight", "loss_weight", "train", "training", "trainable"), True)
MESSAGE_FLAGS |= dict.fromkeys(("loss", "has_loss", "loss_mask", "step_loss_mask"), True) | {"masked": False}
RECORD_FLAGS = ("label", "kto_tag", "weight", "train", "trainable")
# These choose characters within a message, or have opposite meanings in different trainers.
UNREAD_FLAGS = ("train_detail", "train_details", "training_detail", "mask")
BAD_LABELS = ("-1", "bad", "rejected", "undesirable")
WORDS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


def truth(value: object) -> bool | None:
    return WORDS.get(str(value).strip().lower())


def flag(owner: Mapping[str, Any], key: str) -> bool:
    if (value := truth(owner[key])) is None:
        found = json.dumps(owner[key], default=str)[:40]
        raise BadRecordError(
            f'"{key}" is neither true nor false',
            f"it is {found}, but a token is either scored or not; write true or false, or remove the key",
        )
    return value


def reply_is_wanted(message: Mapping[str, Any]) -> bool:
    for key in UNREAD_FLAGS:
        if key in message:
            raise BadRecordError(f'a reply has "{key}"', 'say whether the whole reply is scored with "weight": 1 or 0')
    flags = [flag(message, key) == wanted for key, wanted in MESSAGE_FLAGS.items() if key in message]
    label = message.get("label")
    return all(flags) and truth(label) is not False and str(label).lower() not in BAD_LABELS


def veto(record: Mapping[str, Any], is_text: bool) -> str | None:
    """The key that exempts the whole record, if there is one."""
    for key in (key for key in RECORD_FLAGS if key in record):
        # A label is as often a class, such as a topic, as a verdict on the reply.
        if key == "label" and str(record[key]).strip().lower() != "false":
            if not is_text and (truth(record[key]) is False or str(record[key]).lower() in BAD_LABELS):
                raise BadRecordError(
                    '"label" may be a class or a verdict',
                    f"it is {record[key]}; write false to leave the record out, or remove the key to train on it",
                )
        elif (truth(record[key]) if is_text else flag(record, key)) is False:
            return key
    return None
