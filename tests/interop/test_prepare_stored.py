"""What scripts/prepare_text.py makes of lists and objects that a table has stored as strings."""

import csv

import numpy as np
import pytest

from preparation.stored_values import stored_value
from text_preparation import UNTAGGED, chat_of, prepare, prepare_records, refusal, save_model, scored_runs

CHAT = chat_of('It\'s "é" \\ \u200b?', "None\n(True)", "And 😀?", "{'a': 1}")
OTHER = chat_of("", "No.")[1:]


def write_csv(folder, record):
    """Like pandas, the csv module writes a list as Python prints it."""
    with (folder / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([record, record.values()])
    return folder / "a.csv"


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": CHAT[:3], "completion": CHAT[3:]},
        {"prompt": [{"name": None} | message for message in CHAT[:3]], "completion": CHAT[3]},
        {"messages": CHAT, "chat_template_kwargs": {"a": False}, "completion": CHAT[3:]},
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        {"prompt": CHAT[:3], "chosen": CHAT[3:], "rejected": OTHER},
        {"instruction": "a", "output": "b", "history": [("c", "d")]},
    ],
)
def test_python_notation_gives_the_tokens_of_json(tmp_path, record):
    model = save_model(tmp_path, UNTAGGED)
    assert prepare(model, write_csv(tmp_path, record)) == prepare_records(model, record)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": np.array(CHAT)}, "NumPy array as pandas prints it; save the table as Parquet"),
        ({"prompt": np.array(CHAT[:3]), "completion": "a"}, '"prompt" holds unreadable messages: it is a NumPy'),
        ({"prompt": "a", "completion": str(CHAT[3:])[:-4]}, "cut short"),
        ({"prompt": "a", "completion": [CHAT[3] | {"tool_calls": np.array([{}])}]}, "NumPy"),
        ({"messages": CHAT, "completion": OTHER}, '"completion" is another'),
        ({"instruction": CHAT[:1], "output": "a"}, '"instruction" holds messages'),
        ({"instruction": "a", "input": CHAT[:1], "output": "a"}, '"input" holds messages'),
        ({"instruction": "a", "response": OTHER}, '"response" holds messages'),
        ({"question": CHAT[:1], "chosen": "a", "rejected": "b"}, '"question" holds messages'),
        ({"system": [{"role": "system", "content": "a"}], "messages": CHAT}, '"system" holds messages'),
    ],
)
def test_messages_never_pass_for_text(tmp_path, record, message):
    assert message in refusal(save_model(tmp_path, UNTAGGED), write_csv(tmp_path, record))


def test_replies_that_only_resemble_messages_are_text(tmp_path):
    replies = ['[{"from": "Rome", "value": 3}]', "[{'name': 'Al', 'role': 'user'}]", f"{OTHER} is a chat."]
    records = [{"prompt": "a", "completion": reply} for reply in replies]
    documents = prepare_records(save_model(tmp_path, UNTAGGED), *records)
    assert list(map(scored_runs, documents)) == [[reply + "<|done|>"] for reply in replies]


def test_only_plain_values_are_read():
    value = [{"a": [1e-07, -2, None, True], "b": "".join(map(chr, range(0, 0xD800, 97))) + "\U0010ffff😀'\"\\"}]
    assert stored_value(repr(value)) == value
    for text in ("['a' 'b']", "[print('a')]", "[1 + 1]", "[" * 10**5 + "'a'", "['" + "\\'" * 10**6):
        with pytest.raises(ValueError, match=r"Parquet|too deeply"):
            stored_value(text)
