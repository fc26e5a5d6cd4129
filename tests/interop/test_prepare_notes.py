"""scripts/prepare_text.py reads, refuses or notes context fields and empty replies."""

import pytest

from text_preparation import (
    UNTAGGED,
    chat_of,
    prepare,
    prepare_records,
    refusal,
    save_model,
    write_containers,
    write_records,
)

ASKED = {"prompt": "Sum up.", "completion": "Short."}
CHAT = chat_of("Sum up.", "Short.")


@pytest.mark.parametrize("name", ["input", "context"])
def test_an_input_follows_the_prompt(tmp_path, capsys, name):
    model = save_model(tmp_path, UNTAGGED)
    expected = prepare_records(model, ASKED | {"prompt": "Sum up.\nA page"}, ASKED)
    for path in write_containers(tmp_path, [ASKED | {name: "A page"}, ASKED | {name: ""}]):
        assert prepare(model, path) == expected, path
    assert "note: " not in capsys.readouterr().out
    assert prepare_records(model, ASKED | {"prompt": "Sum up.\nA page", name: "A page"}) == expected[:1]
    assert "not added again" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("template", "prompt"),
    [(None, "a"), (UNTAGGED, CHAT[:1]), (UNTAGGED, "<s><|turn|>user:\na<|done|>\n<|turn|>assistant:\n")],
    ids=["base", "messages", "templated"],
)
def test_an_input_with_no_place_is_refused(tmp_path, template, prompt):
    path = write_records(tmp_path / "a.jsonl", ASKED | {"prompt": prompt, "input": "A page"})
    assert '"input" would be left out' in refusal(save_model(tmp_path, template), path)


@pytest.mark.parametrize(
    ("record", "note"),
    [
        (ASKED | {"passages": ["A page"]}, '"passages", which is not read'),
        (ASKED | {"instruction": "Be brief."}, '"instruction", which is not read'),
        ({"messages": CHAT, "context": "A page"}, '"context", which is not read'),
        ({"chosen": CHAT, "rejected": chat_of("Sum up.", "No."), "input": "A page"}, '"input", which is not read'),
        ({"text": str(CHAT)}, 'messages in "text"'),
        (ASKED | {"completion": ""}, "an empty reply"),
        ({"messages": chat_of("a", " ", "b", "c")}, "an empty reply"),
        ({"instruction": "a", "output": "b", "history": [["c", ""]]}, "an empty reply"),
    ],
)
def test_the_summary_counts_and_places_a_note(tmp_path, capsys, record, note):
    prepare_records(save_model(tmp_path, UNTAGGED), record, record)
    line, _ = capsys.readouterr().out.splitlines()
    assert line.startswith(f"note: 2 records had {note}")
    assert line.endswith("a.jsonl:1)")


def test_an_empty_completion_is_noted_without_a_template(tmp_path, capsys):
    prepare_records(save_model(tmp_path), ASKED, ASKED | {"completion": ""})
    assert "note: 1 record had an empty reply" in capsys.readouterr().out


def test_repeated_questions_and_unscored_replies_get_no_note(tmp_path, capsys):
    unscored = [CHAT[0], CHAT[1] | {"content": "", "weight": 0}, *CHAT]
    prepare_records(save_model(tmp_path, UNTAGGED), {"messages": unscored, "prompt": "Sum up.", "id": "7"})
    assert "note: " not in capsys.readouterr().out
