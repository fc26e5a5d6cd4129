"""What scripts/prepare_text.py makes of records in the style of Alpaca."""

import pytest

from text_preparation import (
    TAGGED,
    UNTAGGED,
    chat_of,
    expected_chat,
    prepare,
    prepare_records,
    refusal,
    save_model,
    scored_runs,
    trained_tokenizer,
    write_containers,
    write_records,
)

PLAIN = {"instruction": "Name a licence.", "input": "", "output": "The GPL"}
FULL = {"instruction": "Add them.", "input": '2, "3"\n4', "output": "9", "system": "Be brief."}
FULL |= {"history": [["Ready?", "Yes, naïvely."]]}


def test_every_container_gives_the_chat_that_transformers_renders(tmp_path, capsys):
    records = [PLAIN, PLAIN | {"input": None}, PLAIN | {"output": ""}, PLAIN | {"output": None}, FULL]
    short = chat_of("Name a licence.", "The GPL")
    long = [
        {"role": "system", "content": "Be brief."},
        *chat_of("Ready?", "Yes, naïvely.", 'Add them.\n2, "3"\n4', "9"),
    ]
    model = save_model(tmp_path, UNTAGGED)
    for path in write_containers(tmp_path, records):
        assert prepare(model, path) == [expected_chat(chat, TAGGED) for chat in (short, short, long)], path
        assert "left out 2 records: the reply is empty" in capsys.readouterr().out


def test_dolly_and_other_spellings(tmp_path):
    records = [
        {"instruction": "Add.", "context": "2 2", "response": "4", "category": "sums"},
        {"instruction": "Add.", "input": "2 2", "output": 4, "prompt": "Task: Add. Input: 2 2", "history": []},
        {"instruction": "", "input": "Add.\n2 2", "output": "4"},
    ]
    expected = expected_chat(chat_of("Add.\n2 2", "4"), TAGGED)
    assert prepare_records(save_model(tmp_path, UNTAGGED), *records) == [expected] * 3


def test_without_a_template_the_parts_stand_under_headings(tmp_path):
    plain, full = prepare_records(save_model(tmp_path), PLAIN, FULL)
    assert plain[0] == trained_tokenizer().encode("### Instruction:\nName a licence.\n\n### Response:\nThe GPL</s>")
    assert full[0] == trained_tokenizer().encode(
        "Be brief.\n\n### Instruction:\nReady?\n\n### Response:\nYes, naïvely.</s>\n\n"
        '### Instruction:\nAdd them.\n\n### Input:\n2, "3"\n4\n\n### Response:\n9</s>'
    )
    assert (scored_runs(plain), scored_runs(full)) == (["The GPL</s>"], ["Yes, naïvely.</s>", "9</s>"])


def test_a_text_column_wins_unless_instructions_are_asked_for(tmp_path, capsys):
    model, path = save_model(tmp_path, UNTAGGED), write_records(tmp_path / "a.jsonl", PLAIN | {"text": "whole"})
    assert prepare(model, path) == [(trained_tokenizer().encode("whole</s>"),)]
    assert "which --instructions reads" in capsys.readouterr().out
    assert prepare(model, path, "--instructions") == prepare_records(model, PLAIN)


@pytest.mark.parametrize("template", [None, UNTAGGED], ids=["base", "chat"])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"instruction": "a", "answer": "b"}, 'has "instruction", "answer"'),
        (PLAIN | {"instruction": " "}, "there is no instruction"),
        (PLAIN | {"output": ["a", "b"]}, '"output" must be a string'),
        (PLAIN | {"output": "\ud800"}, "is not UTF-8"),
        (PLAIN | {"response": "BSD"}, '"output" and "response" differ'),
        (PLAIN | {"question": "Why?"}, '"question" would be left out'),
        (PLAIN | {"reasoning": "Hm."}, '"reasoning" would be left out'),
        (PLAIN | {"history": ["ab", "cd"]}, '"history" must be a list of'),
        (PLAIN | {"history": "[['a' 'b']]"}, '"history" is a string that is not JSON'),
    ],
)
def test_a_bad_instruction_is_named_or_skipped(tmp_path, template, record, message):
    model, path = save_model(tmp_path, template), write_records(tmp_path / "a.jsonl", PLAIN, record)
    error = refusal(model, path)
    assert "a.jsonl:2: " in error
    assert message in error
    assert len(prepare(model, path, "--skip-bad")) == 1
