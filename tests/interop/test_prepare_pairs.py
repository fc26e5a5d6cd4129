"""What scripts/prepare_text.py makes of preference pairs, against transformers' tokens."""

import h5py
import pytest

from text_preparation import (
    TAGGED,
    UNTAGGED,
    chat_of,
    output_of,
    prepare,
    prepare_records,
    refusal,
    save_model,
    scored_runs,
    stored_record,
    trained_tokenizer,
    write_containers,
    write_records,
)

SYSTEM = [{"role": "system", "content": "Be brief."}]
ASKED = chat_of("Ready?", "Yes.", "Which licence?")
CHOSEN, REJECTED = ([{"role": "assistant", "content": text}] for text in ("The GPL", "None, naïvely."))
TEXTS = {"chosen": "The GPL", "rejected": "None, naïvely."}
PAIR = {"prompt": "Which licence?"} | TEXTS
WHOLE = {"chosen": ASKED + CHOSEN, "rejected": ASKED + REJECTED}


def expected_pair(prompt):
    """What follows the generation prompt is scored, except the line break after the end of the turn."""

    def tokens(messages, **options):
        return trained_tokenizer().apply_chat_template(messages, chat_template=UNTAGGED, **options)["input_ids"]

    start = len(tokens(prompt, add_generation_prompt=True))
    wholes = [tokens(prompt + reply) for reply in (CHOSEN, REJECTED)]
    return [(whole, [0] * start + [1] * (len(whole) - start - 1) + [0]) for whole in wholes]


def stored_pairs(model):
    with h5py.File(output_of(model)) as file:
        if "pairs" not in file:
            return None
        assert (file["pairs"].shape, file["pairs"].dtype) == ((), "int64")
        return file["pairs"][()]


def shared(messages):
    return [{"from": {"user": "human", "assistant": "gpt"}[one["role"]], "value": one["content"]} for one in messages]


SPELLINGS = {
    "strings": (PAIR, ASKED[2:]),
    "lists": ({"prompt": ASKED, "chosen": CHOSEN, "rejected": REJECTED}, ASKED),
    "a list and strings": ({"prompt": ASKED} | TEXTS, ASKED),
    "a string and lists": (PAIR | {"chosen": CHOSEN, "rejected": REJECTED}, ASKED[2:]),
    "implicit": (WHOLE | {"system": "Be brief."}, SYSTEM + ASKED),
    "a repeated string": (WHOLE | {"prompt": "Ready?"}, ASKED),
    "a repeated list": (WHOLE | {"prompt": ASKED}, ASKED),
    "a list before whole chats": (WHOLE | {"prompt": SYSTEM}, SYSTEM + ASKED),
    "Orca": ({"system": "Be brief.", "question": "Which licence?"} | TEXTS, SYSTEM + ASKED[2:]),
    "an input alone": ({"system": "", "input": "Which licence?"} | TEXTS, ASKED[2:]),
    "Alpaca": ({"instruction": "Which licence?", "input": "", "history": [["Ready?", "Yes."]]} | TEXTS, ASKED),
    "ShareGPT": ({"conversations": shared(ASKED), "chosen": shared(CHOSEN)[0], "rejected": shared(REJECTED)[0]}, ASKED),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_in_every_container_scores_the_last_reply(tmp_path, name):
    record, prompt = SPELLINGS[name]
    model, paths = save_model(tmp_path, UNTAGGED), write_containers(tmp_path, [record])
    assert prepare(model, *paths) == expected_pair(prompt) * len(paths)
    assert stored_pairs(model) == len(paths)
    assert stored_record(model)["stop_tokens"] == [trained_tokenizer().convert_tokens_to_ids("<|done|>")]


@pytest.mark.parametrize("replies", [WHOLE, TEXTS], ids=["whole", "texts"])
def test_a_record_with_a_finished_chat_is_a_chat_unless_pairs_are_asked_for(tmp_path, capsys, replies):
    model = save_model(tmp_path, TAGGED)
    path = write_records(tmp_path / "a.jsonl", {"prompt": "Ready?", "messages": WHOLE["chosen"]} | replies)
    assert [scored_runs(document) for document in prepare(model, path)] == [["Yes.<|done|>", "The GPL<|done|>"]]
    assert stored_pairs(model) is None
    assert "which --pairs reads" in capsys.readouterr().out
    assert prepare(model, path, "--pairs") == expected_pair(ASKED)


def test_later_questions_are_not_scored(tmp_path):
    record = WHOLE | {"chosen": WHOLE["chosen"] + chat_of("Sure?", "Quite.")}
    chosen, _ = prepare_records(save_model(tmp_path, UNTAGGED), record)
    assert scored_runs(chosen) == ["The GPL<|done|>", "Quite.<|done|>"]


def test_without_a_template_strings_are_joined(tmp_path):
    explicit = {"prompt": "This is", "chosen": " free", "rejected": " the license</s>"}
    implicit = {"chosen": "This is free", "rejected": "This is the license"}
    orca = {"system": "Be brief.", "question": "Which?", "history": [["a", "b"]]} | TEXTS
    documents = prepare_records(save_model(tmp_path), explicit, implicit, orca)
    assert [tokens for tokens, _ in documents[:2]] == [
        trained_tokenizer().encode(text + "</s>") for text in implicit.values()
    ]
    assert documents[:2] == documents[2:4]
    runs = [[" free</s>"], [" the license</s>"], ["The GPL</s>"], ["None, naïvely.</s>"]]
    assert [*map(scored_runs, documents[2:])] == runs


@pytest.mark.parametrize("rejected", ["This is the licenz", "This is the licen"])
def test_texts_that_part_within_a_token_are_scored_from_the_same_token(tmp_path, rejected):
    documents = prepare_records(save_model(tmp_path, UNTAGGED), {"chosen": "This is the license", "rejected": rejected})
    prompts = [tokens[: mask.index(1)] for tokens, mask in documents]
    assert prompts == [trained_tokenizer().encode("This is the")] * 2
    assert scored_runs(documents[1]) == [rejected.removeprefix("This is the") + "</s>"]


def test_rendered_strings_are_not_rendered_again(tmp_path):
    prompt = trained_tokenizer().apply_chat_template(
        ASKED, chat_template=UNTAGGED, add_generation_prompt=True, tokenize=False
    )
    implicit = {side: f"{prompt}{text}<|done|>" for side, text in TEXTS.items()}
    expected = [(tokens[:-1], mask[:-1]) for tokens, mask in expected_pair(ASKED)]
    assert prepare_records(save_model(tmp_path, UNTAGGED), PAIR | {"prompt": prompt}, implicit) == expected * 2


def test_pairs_that_teach_nothing_are_counted_and_show_prints_both_sides(tmp_path, capsys):
    same = [PAIR | {"rejected": "The GPL"}, PAIR | {"rejected": "The GPL<|done|>"}, PAIR | {"rejected": CHOSEN}]
    empty = [PAIR | {"rejected": " "}, PAIR | {"rejected": None}, WHOLE | {"rejected": ASKED + chat_of("", "")[1:]}]
    path = write_records(tmp_path / "a.jsonl", *same, *empty, PAIR, PAIR)
    assert prepare(save_model(tmp_path, UNTAGGED), path, "--show", 1) == expected_pair(ASKED[2:]) * 2
    asked = ["<s><|turn|>user:", "Which licence?<|done|>", "<|turn|>assistant:"]
    *lines, summary = capsys.readouterr().out.splitlines()
    assert lines == [
        *["--- pair 1, chosen; ⟦this⟧ is scored", *asked, "⟦The GPL<|done|>⟧", ""],
        *["--- pair 1, rejected; ⟦this⟧ is scored", *asked, "⟦None, naïvely.<|done|>⟧", ""],
        f'left out 3 records: "chosen" and "rejected" are the same (first at {path}:1)',
        f'left out 3 records: "rejected" is empty (first at {path}:4)',
    ]
    assert "in 4 documents, which are 2 pairs" in summary


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "Some text"}, "is not a preference pair"),
        ({"prompt": "a", "chosen": "b"}, "a field is missing"),
        ({"problem": "Which?"} | TEXTS, "has no prompt"),
        ({"chosen": CHOSEN, "rejected": REJECTED}, "has no prompt"),
        (WHOLE | {"rejected": chat_of("Other?", "No.")}, "do not answer the same prompt"),
        (WHOLE | {"rejected": ASKED}, "do not answer the same prompt"),
        (PAIR | {"chosen": 0, "rejected": 1}, '"chosen" must be a string'),
        (PAIR | {"chosen": str(CHOSEN)[:-5]}, '"chosen" holds unreadable messages'),
        (PAIR | {"rejected": [{"role": "assistant"}]}, 'message 1 of "rejected" needs "content"'),
        (PAIR | {"rejected": "\ud800"}, "is not UTF-8"),
        (PAIR | {"prompt": ASKED, "context": "A page"}, '"context" would be left out'),
        (WHOLE | {"history": [["a", "b"]]}, '"history" would be left out'),
    ],
)
def test_a_bad_pair_is_named_or_skipped_whole(tmp_path, record, message):
    model, path = save_model(tmp_path, UNTAGGED), write_records(tmp_path / "a.jsonl", PAIR, record, PAIR)
    error = refusal(model, path)
    assert "a.jsonl:2: " in error
    assert message in error
    assert prepare(model, path, "--skip-bad") == expected_pair(ASKED[2:]) * 2


def test_pairs_do_not_mix_with_text(tmp_path):
    model, pairs = save_model(tmp_path, UNTAGGED), write_records(tmp_path / "a.jsonl", PAIR)
    text = tmp_path / "b.txt"
    text.write_text("Some text")
    assert f"a.jsonl:1: is a preference pair: {text} is not" in refusal(model, text, pairs)
    assert "b.txt: is not a preference pair" in refusal(model, pairs, text, "--skip-bad")
    assert "b.txt: is not a preference pair: --pairs" in refusal(model, text, "--pairs")
    assert prepare(model, text, pairs, "--skip-bad") == [(trained_tokenizer().encode("Some text</s>"),)]
    assert (stored_pairs(model), stored_record(model)["chat_templates"]) == (None, {})
