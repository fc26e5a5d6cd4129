"""What scripts/prepare_text.py makes of chats, against transformers' tokens and masks."""

import itertools
import json
import shutil

import httpx
import huggingface_hub
import pytest
import transformers

from harness import tessera, write_deck
from text_preparation import (
    chat_of,
    expected_chat,
    prepare,
    prepare_records,
    refusal,
    save_model,
    scored_runs,
    stored_record,
    trained_tokenizer,
    write_records,
)

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes, naïvely 🙂"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Which token ends a turn? yes"},
    {"role": "assistant", "content": "It is <|done|> here, 日本語."},
    {"role": "user", "content": "Thanks"},
]

# One of each habit that published templates have. [[ and ]] stand around what the model must learn to write.
ASK = "{% if add_generation_prompt %}<|turn|>assistant:\n{% endif %}"
TURNS = """{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}:
{% if m.role == 'assistant' %}[[REPLY<|done|>]]{% else %}CONTENT<|done|>{% endif %}{{ '\\n' }}{% endfor %}"""


def turns(reply="{{ m.content }}", content="{{ m.content }}"):
    return TURNS.replace("REPLY", reply).replace("CONTENT", content)


TEMPLATES = {
    "plain": turns() + ASK,
    "no generation prompt": turns(),
    "thinks in the last turn": turns(reply="{% if loop.last %}(thinks) {% endif %}{{ m.content }}") + ASK,
    "ends with a token": turns() + ASK + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
    "notes the last question": turns(content="{% if loop.last %}(last) {% endif %}{{ m.content }}") + ASK,
    "trims": turns(reply="{{ m.content | trim }}", content="{{ m.content | trim }}") + ASK,
    "capitalizes": turns(reply="{{ m.content | capitalize }}", content="{{ m.content | capitalize }}") + ASK,
    "brackets questions": """{% for m in messages %}{% if m.role == 'assistant' %}[[ {{ m.content }} </s>]]
{%- else %}<s>[Q] {{ m.content }} [/Q]{% endif %}{% endfor %}""",
    "moves the system prompt": """{% for m in messages[1:] %}{% if m.role == 'assistant' %}[[{{ m.content }}</s>]]
{%- else %}[Q]{{ messages[0].content if loop.index == 3 }}{{ m.content }}[/Q]{% endif %}{% endfor %}""",
    "closes the last turn otherwise": turns().replace("<|done|>]]", "{{ '</s>' if loop.last else '<|done|>' }}]]")
    + ASK,
    "lists tools": "{% if tools is not none %}{{ tools | tojson }}{% endif %}{{ mood }}" + turns() + ASK,
}


def marked(template):
    return template.replace("[[", "{% generation %}").replace("]]", "{% endgeneration %}")


def unmarked(template):
    return template.replace("[[", "").replace("]]", "")


PLAIN = TEMPLATES["plain"]
TOOLS = [{"type": "function", "function": {"name": "queue", "parameters": {"type": "object"}}}]
ARGUMENTS = {"name": "bööst", "nodes": 2}
THOUGHT = "<think>Count them.</think>Two."


def with_calls(call):
    reply = "{{ m.content }}{% for c in m.tool_calls %}<s>" + call + "<unk>{% endfor %}"
    return "{% for tool in tools or () %}{{ tool | tojson }}{% endfor %}" + turns(reply=reply) + ASK


CALLING = with_calls("{{ c.function.name }}{{ c.function.arguments | tojson }}")


def changed(messages, turn, **keys):
    return [*messages[:turn], messages[turn] | keys, *messages[turn + 1 :]]


def call_chat(arguments=ARGUMENTS, content=""):
    call = {"type": "function", "function": {"name": "queue", "arguments": arguments}}
    messages = changed(chat_of("Is it free?", content, "idle", "It is."), 1, tool_calls=[call])
    return changed(messages, 2, role="tool")


@pytest.mark.parametrize("form", [marked, unmarked])
@pytest.mark.parametrize("name", TEMPLATES)
def test_chats_get_the_tokens_and_the_mask_that_transformers_gives(tmp_path, name, form):
    model = save_model(tmp_path, form(TEMPLATES[name]))
    tools = [{"name": "a<b", "about": "é"}] if name == "lists tools" else None
    whole = CHAT[:-1]
    records = [{"messages": CHAT}, {"messages": whole, "tools": tools, "chat_template_kwargs": {"mood": "calm"}}]
    assert prepare(model, write_records(tmp_path / "a.jsonl", *records)) == [
        expected_chat(CHAT, marked(TEMPLATES[name])),
        expected_chat(whole, marked(TEMPLATES[name]), tools=tools, mood="calm"),
    ]


@pytest.mark.parametrize("form", [marked, unmarked])
def test_only_a_completion_is_scored(tmp_path, form):
    model = save_model(tmp_path)
    (tmp_path / "mine.jinja").write_text(form(TEMPLATES["plain"]))
    records = [
        {"prompt": CHAT[1]["content"], "completion": "yes", "messages": None},
        {"prompt": CHAT[:4], "completion": CHAT[4:5]},
    ]
    path = write_records(tmp_path / "a.jsonl", *records)
    short, (tokens, mask) = prepare(model, path, "--chat-template", tmp_path / "mine.jinja")
    assert short == expected_chat(CHAT[1:3], marked(TEMPLATES["plain"]))
    assert trained_tokenizer().decode(list(itertools.compress(tokens, mask))) == CHAT[4]["content"] + "<|done|>"


def test_turns_that_end_in_ordinary_text_are_scored_one_by_one(tmp_path):
    template = "{% for m in messages %}## {{ m.role }}: {{ m.content }}~\n{% endfor %}"
    model = save_model(tmp_path, template + "{{ '## assistant:' if add_generation_prompt else eos_token }}")
    (document,) = prepare_records(model, {"messages": chat_of("a", "user", "assistant", "a")})
    assert scored_runs(document) == [" user~\n", " a~\n</s>"]


def test_tags_around_every_turn_score_only_replies(tmp_path):
    model = save_model(tmp_path, marked(turns(content="[[{{ m.content }}]]") + ASK))
    assert prepare_records(model, {"messages": CHAT}) == [expected_chat(CHAT, marked(PLAIN))]


def test_an_empty_reply_scores_its_end(tmp_path):
    (document,) = prepare_records(save_model(tmp_path, unmarked(PLAIN)), {"messages": chat_of("", "", "b", " ")})
    assert scored_runs(document) == ["<|done|>", " <|done|>"]


@pytest.mark.parametrize("form", [marked, unmarked])
def test_replies_and_records_that_opt_out_are_not_scored(tmp_path, capsys, form):
    messages = chat_of("Two?", "Three.", "No.", "Two.")
    flags = [{"weight": 0}, {"weight": "0.0"}, {"train": False}, {"loss": False}, {"masked": True}, {"label": False}]
    kept = [{"messages": changed(changed(messages, 1, **flag), 2, weight=1), "label": True} for flag in flags]
    unwanted = [
        {"messages": messages, "label": False},
        {"prompt": "Two?", "completion": "Three.", "label": "False"},
        {"text": "Three.", "label": False},
        {"messages": changed(messages[:2], 1, weight=0)},
    ]
    model = save_model(tmp_path, form(PLAIN))
    documents = prepare_records(model, *kept, *unwanted)
    assert [tokens for tokens, _ in documents] == [expected_chat(messages, marked(PLAIN))[0]] * len(flags)
    assert [scored_runs(document) for document in documents] == [["Two.<|done|>"]] * len(flags)
    assert 'left out 3 records: "label" says not to train on it' in capsys.readouterr().out
    assert "nothing would be scored" in refusal(model, write_records(tmp_path / "b.jsonl", *unwanted))


def test_every_spelling_of_a_chat_gives_the_same_document(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, *chat_of("How many?", "Only two.")]
    shared = [{"from": "human", "value": "How many?"}, {"from": "gpt", "value": "Only two."}]
    parts = [{"type": "text", "text": "Only "}, {"type": "output_text", "text": "two."}]
    asked = trained_tokenizer().apply_chat_template(
        messages[:2], chat_template=unmarked(PLAIN), add_generation_prompt=True, tokenize=False
    )
    records = [
        {"messages": [message | {"role": message["role"].title()} for message in messages]},
        {"conversations": [{"from": "system", "value": "Be brief."}, *shared]},
        {"conversations": shared, "system": "Be brief.", "tools": ""},
        {"messages": json.dumps(messages), "tools": "[]"},
        {"messages": changed(messages, 2, content=parts, tool_calls=[], reasoning_content=None)},
        {"messages": changed(messages, 2, content=[{"type": "text", "value": "Only two."}])},
        {"messages": changed(messages, 2, content="Only two.<|done|>")},
        {"messages": messages[:2], "completion": "Only two."},
        {"messages": changed(messages, 2, content="", refusal="Only two."), "id": 7, "answer": "2", "history": []},
        {"prompt": json.dumps(messages[:2]), "completion": json.dumps(messages[2:])},
        {"prompt": "How many?", "completion": "Only two.", "system": "Be brief."},
    ]
    tokens, mask = expected_chat(messages, marked(PLAIN))
    model = save_model(tmp_path, unmarked(PLAIN))
    assert prepare_records(model, *records) == [(tokens, mask)] * len(records)
    # The template's line break after the last turn is all that a prompt which was rendered beforehand lacks.
    for ending in ("", "<|done|>"):
        rendered = {"prompt": asked, "completion": "Only two." + ending}
        assert prepare_records(model, rendered) == [(tokens[:-1], mask[:-1])]


def test_a_template_that_reads_parts_gets_them(tmp_path):
    each = "{% for part in m.content %}({{ part.text }}){% endfor %}"
    template = turns(reply=each, content=each) + ASK
    messages = chat_of(*[[{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]] * 2)
    documents = prepare_records(save_model(tmp_path, unmarked(template)), {"messages": messages})
    assert documents == [expected_chat(messages, marked(template))]


@pytest.mark.parametrize("form", [marked, unmarked])
def test_every_spelling_of_a_tool_call_gives_the_same_document(tmp_path, form):
    call = {"name": "queue", "arguments": json.dumps(ARGUMENTS)}
    shared = {"human": "Is it free?", "function_call": json.dumps(call), "observation": "idle", "gpt": "It is."}
    records = [
        {"messages": call_chat(), "tools": TOOLS},
        {"messages": call_chat(json.dumps(ARGUMENTS), None), "tools": json.dumps(TOOLS)},
        {"messages": changed(call_chat(), 1, tool_calls=json.dumps([call])), "tools": [json.dumps(TOOLS[0])]},
        {"messages": changed(call_chat(), 1, tool_calls=None, function_call=call), "functions": TOOLS},
        {"conversations": [{"from": role, "value": text} for role, text in shared.items()], "tools": TOOLS},
    ]
    model = save_model(tmp_path, form(CALLING))
    assert prepare_records(model, *records) == [expected_chat(call_chat(), marked(CALLING), tools=TOOLS)] * 5
    assert stored_record(model)["stop_tokens"] == [trained_tokenizer().convert_tokens_to_ids("<|done|>")]


@pytest.mark.parametrize("call", ["{{ c.function.name + c.function.arguments }}", "{{ c.name }}{{ c.arguments }}"])
def test_a_template_that_writes_arguments_as_they_are_gets_json(tmp_path, call):
    record = {"messages": call_chat(json.dumps(ARGUMENTS))}
    (document,) = prepare_records(save_model(tmp_path, unmarked(with_calls(call))), record)
    assert scored_runs(document) == ['<s>queue{"name": "bööst", "nodes": 2}<unk><|done|>', "It is.<|done|>"]


def test_only_the_last_reply_needs_its_reasoning(tmp_path):
    reply = """{% set halves = m.content.removeprefix('<think>').rpartition('</think>') %}
{% if loop.last %}(so {{ m.reasoning_content or halves[0] }}){% endif %}{{ halves[2] }}"""
    template = turns(reply=reply) + ASK
    inline = chat_of("How many?", THOUGHT, "Sure?", THOUGHT)
    apart = changed(inline, 3, content="Two.", thinking="Count them.")
    documents = prepare_records(save_model(tmp_path, unmarked(template)), {"messages": inline}, {"messages": apart})
    assert documents == [expected_chat(inline, marked(template))] * 2
    assert scored_runs(documents[0]) == ["Two.<|done|>", "(so Count them.)Two.<|done|>"]


def test_a_variable_moves_the_start_of_the_reply_record_by_record(tmp_path):
    template = unmarked(turns(reply="(hm){{ m.content }}") + ASK) + "{{ '(hm)' if add_generation_prompt and hasty }}"
    records = [{"messages": chat_of("a", "b"), "chat_template_kwargs": {"hasty": hasty}} for hasty in (0, 1, 0)]
    documents = prepare_records(save_model(tmp_path, template), *records)
    assert [scored_runs(document) for document in documents] == [["(hm)b<|done|>"], ["b<|done|>"], ["(hm)b<|done|>"]]


@pytest.mark.parametrize("form", [marked, unmarked])
@pytest.mark.parametrize(
    ("template", "record", "loss"),
    [
        (PLAIN, {"messages": call_chat()}, "a tool call: message 2"),
        (PLAIN, {"messages": call_chat(content=None)}, "a tool call: message 2"),
        (with_calls("{{ c.function.name }}"), {"messages": call_chat({"nodes": 2})}, "a tool call"),
        (PLAIN, {"messages": CHAT, "tools": TOOLS}, '"tools"'),
        (PLAIN, {"messages": CHAT, "documents": [{"text": "Two."}]}, '"documents"'),
        (PLAIN, {"messages": changed(CHAT, 4, reasoning_content="Hm.")}, "the last reply's reasoning: message 5"),
        (turns(reply="{{ m.content.split('</think>')[-1] }}"), {"messages": chat_of("?", THOUGHT)}, "the last reply's"),
        (turns(reply="{{ m.content.split(';')[0] }}"), {"messages": chat_of("?", "a; b")}, "a message: message 2"),
        (turns(content="{{ m.content if m.role == 'user' }}"), {"messages": CHAT}, "a message: message 1 (system)"),
        (
            CALLING.replace("[[{{ m.content }}", "[[{{ m.content if not m.tool_calls }}"),
            {"messages": call_chat(content="free")},
            "a message: message 2",
        ),
    ],
)
def test_what_a_template_drops_is_refused(tmp_path, form, template, record, loss):
    path = write_records(tmp_path / "a.jsonl", {"messages": chat_of("a", "b")}, record)
    assert f"a.jsonl:2: the chat template drops {loss}" in refusal(save_model(tmp_path, form(template)), path)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"content": "?"}]}, 'message 1 of "messages" needs "role"'),
        ({"messages": chat_of("?")}, "nothing would be scored"),
        ({"messages": chat_of("?", None)}, 'message 2 of "messages" needs "content"'),
        ({"messages": changed(CHAT, 0, role="robot")}, "no robots"),
        ({"messages": changed(CHAT, 2, role="asistant")}, 'message 3 has "asistant"'),
        ({"messages": changed(CHAT, 2, weight=0.5)}, '"weight" is neither true nor false'),
        ({"messages": changed(CHAT, 1, content=[{"type": "image"}])}, 'of type "image"'),
        ({"messages": CHAT, "label": 0}, "a class or a verdict"),
        ({"messages": CHAT, "response": "Welcome."}, '"response" would be left out'),
        ({"prompt": "a", "completion": "b", "history": [["c", "d"]]}, '"history" would be left out'),
        ({"prompt": "a", "completion": "b", "reasoning_content": "Hm."}, '"reasoning_content" would be left out'),
        ({"messages": CHAT, "system": "Be long."}, "one system prompt"),
        ({"messages": CHAT[:3], "completion": "no"}, "remove one of them"),
        ({"messages": CHAT, "chat_template_kwargs": {"tokenize": True}}, "the template's own variables"),
        ({"messages": call_chat("{nodes: 2}")}, "a string that is not JSON"),
    ],
)
def test_a_chat_without_one_reading_is_refused(tmp_path, record, message):
    guard = "{% if messages[0].role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    error = refusal(save_model(tmp_path, guard + unmarked(PLAIN)), write_records(tmp_path / "a.jsonl", record))
    assert "a.jsonl:1: " in error
    assert message in error


def test_skip_bad_counts_by_cause_and_show_marks_what_is_scored(tmp_path, capsys):
    good, lossy = {"messages": chat_of("Two?", "Yes.")}, {"messages": call_chat()}
    path = write_records(tmp_path / "a.jsonl", lossy, good, {"question": "?"}, lossy, {"text": "Some text"}, good)
    assert len(prepare(save_model(tmp_path, unmarked(PLAIN)), path, "--skip-bad", "--show", 2)) == 3
    assert capsys.readouterr().out.splitlines()[:-1] == [
        "--- document 1; ⟦this⟧ is scored",
        *["<s><|turn|>user:", "Two?<|done|>", "<|turn|>assistant:", "⟦Yes.<|done|>⟧", ""],
        "--- document 2; ⟦this⟧ is scored",
        "⟦<s>Some text</s>⟧",
        f"left out 2 records: the chat template drops a tool call (first at {path}:1)",
        f"left out 1 record: a field is missing (first at {path}:3)",
    ]


def test_a_broken_template_is_not_skipped(tmp_path):
    path = write_records(tmp_path / "a.jsonl", {"text": "fine"}, {"messages": CHAT})
    assert "line 1 of the chat template" in refusal(save_model(tmp_path, "{% for %}"), path, "--skip-bad")
    (tmp_path / "model/chat_template.jinja").unlink()
    assert "--chat-template" in refusal(tmp_path / "model", path, "--skip-bad")


def test_named_templates_are_chosen_and_recorded_as_they_are_used(tmp_path):
    model = save_model(tmp_path, unmarked(PLAIN))
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text(unmarked(CALLING))
    documents = prepare_records(model, {"messages": call_chat(), "tools": TOOLS})
    assert documents == [expected_chat(call_chat(), marked(CALLING), tools=TOOLS)]
    assert stored_record(model)["chat_templates"] == {"tool_use": unmarked(CALLING)}
    prepare_records(model, {"messages": CHAT})
    assert stored_record(model)["chat_templates"] == {"default": unmarked(PLAIN)}


def test_a_published_template_and_training_on_its_records(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        folder = huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "tokenizer*", "special*"])
    except (OSError, httpx.HTTPError) as error:
        pytest.skip(f"{name} could not be downloaded: {error}")
    folder = shutil.copytree(folder, tmp_path / "model")
    published = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [CHAT[1:3], CHAT]
    documents = prepare(folder, write_records(tmp_path / "a.jsonl", *({"messages": chat} for chat in chats)))
    for chat, (tokens, mask) in zip(chats, documents, strict=True):
        assert tokens == published.apply_chat_template(chat, return_dict=True)["input_ids"]
        replies = "".join(message["content"] + "<|im_end|>" for message in chat if message["role"] == "assistant")
        assert published.decode(list(itertools.compress(tokens, mask))) == replies
    assert stored_record(folder)["stop_tokens"] == [published.convert_tokens_to_ids("<|im_end|>")]

    keys = {"model.family": "llama", "model.layers": 1, "model.width": 8, "model.heads": 1}
    keys |= {"model.vocab_size": len(published), "data.train": tmp_path / "out/tokens.h5", "data.sequence_length": 128}
    keys |= {"train.steps": 1, "train.batch_size": 2, "run.directory": tmp_path / "run", "run.device": "cpu"}
    assert "2 documents" in tessera("train", write_deck(tmp_path / "deck.ini", keys)).stdout
    shutil.rmtree(tmp_path / "run")
