"""Each family of language models against transformers and PEFT."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

from harness import (
    ROOT,
    checkpoint_path,
    read_tensors,
    relative_error,
    tessera,
    tessera_json,
    write_deck,
    write_documents,
    write_tokens,
)
from tiny_families import (
    FAMILIES,
    FULL,
    LONGROPE,
    SLIDING,
    YARN,
    check_adapter_is_read,
    check_lora,
    family_problem,
    load,
    logits_of,
    settings_of,
    stored_names,
    take_steps,
    train,
)
from tiny_models import VOCABULARY

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|tied|embedding).*")


@pytest.fixture(scope="module", params=FAMILIES)
def trained(request, tmp_path_factory):
    problem = family_problem(request.param, tmp_path_factory.mktemp(request.param))
    return problem, take_steps(problem)


@pytest.mark.parametrize("layout", [None, "tensor", "pipeline"])
def test_five_steps_and_the_export(tmp_path, trained, layout):
    problem, steps = trained
    train(problem, {"run.directory": tmp_path / "run"}, layout)
    steps.check(tmp_path / "run")
    tessera("export", tmp_path / "run", tmp_path / "export")
    exported = load(tmp_path / "export")
    assert type(exported) is type(problem.model)
    assert stored_names(tmp_path / "export") == stored_names(problem.keys["model.init_from"])
    assert relative_error(logits_of(exported, problem), logits_of(problem.model, problem)) < 1e-4


@pytest.mark.parametrize("given", ["absent", -2])
def test_the_padding_tokens_embedding_stays(tmp_path, given):
    token = 1 if given == "absent" else VOCABULARY + given  # OLMo's default, and PyTorch's counting from the end.
    problem = family_problem("olmo2", tmp_path, tie_word_embeddings=False)
    problem.keys["data.train"] = write_tokens(tmp_path / "all.h5", np.arange(1000) % VOCABULARY)
    config = problem.keys["model.init_from"] / "config.json"
    values = json.loads(config.read_text()) | {"pad_token_id": given}
    config.write_text(json.dumps({key: value for key, value in values.items() if value != "absent"}))

    def gradient(name, keys):
        for steps in (4, 5):  # The second job restarts.
            train(problem, keys | {"run.directory": tmp_path / name, "train.steps": steps})
        return read_tensors(checkpoint_path(tmp_path / name, 5), "optimizer/first_moment")["model.embed_tokens.weight"]

    assert not gradient("default", {})[token].any()
    assert gradient("trained", {"model.padding_token": -1})[token].any()


def test_the_deltanet_under_test_remembers_beyond_a_chunk(tmp_path):
    """Otherwise the comparisons would pass with no state carried from one chunk to the next."""
    problem = family_problem("qwen3_5_text", tmp_path, layer_types=["linear_attention"] * 3)
    before = logits_of(problem.model, problem)
    problem.tokens[problem.batch(1)[:, :50]] = 0
    assert relative_error(logits_of(problem.model, problem)[:, 128:], before[:, 128:]) > 1e-2


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("mistral", None),
        ("gemma3_text", "tensor"),
        ("olmo3", None),
        ("smollm3", None),
        ("phi3-short", None),
        ("phi3", "context"),
        ("qwen3_5_text", None),
        ("qwen3_5_text", "tensor"),
        ("mixtral", "expert"),
    ],
)
def test_packed_rows_are_their_documents_run_alone(tmp_path, name, layout):
    # Each document takes LongRoPE's factors by its own length.
    changes = {"original_max_position_embeddings": 6} if name == "phi3" else {}
    problem, random = family_problem(name, tmp_path, **changes), np.random.default_rng(4)
    # Each set fills three rows, or nearly. The first has documents that cross chunks, that end where a chunk does, and
    # that are shorter than the convolution.
    lengths = [141, 129, 65, 61, 23, 21, 9, 3, 2] if name == "qwen3_5_text" else [10, 5, 8, 7, 6, 4, 4]
    documents = [(random.integers(VOCABULARY, size=n), np.arange(n) >= max(n // 4, 1)) for n in lengths]
    keys = {"data.train": write_documents(tmp_path / "chats.h5", documents), "data.packing": "packed"}
    targets = torch.cat([torch.from_numpy(tokens[mask]) for tokens, mask in documents])
    metrics = train(problem, keys | {"train.batch_size": 3, "parallel.microbatch_size": 2}, layout)
    assert set(metrics["scored_targets"]) == {len(targets)}, "each step must take all documents"

    def backward(_):
        logits = [
            problem.model(torch.from_numpy(tokens[None, :-1]), use_cache=False).logits[0, mask[1:]]
            for tokens, mask in documents
        ]
        loss = functional.cross_entropy(torch.cat(logits), targets)
        problem.model.zero_grad()
        loss.backward()
        return loss.item()

    take_steps(problem, backward).check(problem.run)


@pytest.mark.parametrize(
    ("name", "targets", "layout"),
    [
        ("phi3", None, None),
        ("phi3", None, "tensor"),
        ("qwen3_5_text", None, "tensor"),
        ("qwen3_5_text", ["in_proj_qkv", "in_proj_b", "q_proj"], None),
        ("gemma3_text", None, "pipeline"),
        ("olmo2", ["q_proj", "k_proj", "down_proj"], "tensor"),
        ("granite", None, None),
        ("qwen3_moe", ["q_proj", "o_proj"], "tensor"),
        ("qwen3_5_moe_text", ["q_proj", "in_proj_z", "shared_expert_gate"], None),
    ],
)
def test_lora_takes_pefts_steps(tmp_path, name, targets, layout):
    problem = family_problem(name, tmp_path)
    if name == "qwen3_5_moe_text":  # In fp32, PyTorch's own rounding moves the gate's three numbers by 1e-4.
        problem.model.double().set_experts_implementation("eager")
    check_lora(problem, targets or "all-linear", {"lora.targets": targets}, layout, transformers.AutoModelForCausalLM)
    check_adapter_is_read(problem, tmp_path / "adapter")


OLDER_YARN = {key: value for key, value in YARN.items() if key != "rope_theta"}
OLDER_LONGROPE = {key: LONGROPE[key] for key in ("short_factor", "long_factor")}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("mistral", {"sliding_window": None}),
        ("mistral", {"layer_types": [SLIDING, FULL, SLIDING]}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}}),
        ("qwen2", {"use_sliding_window": False}),
        (
            "gemma3_text",
            {
                "rope_local_base_freq": 11.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 2,
                "final_logit_softcapping": None,
            },
        ),
        ("gemma3_text", {"rope_scaling": None}),
        ("olmo2", {"rope_scaling": None}),
        (
            "olmo3",
            {
                "rope_theta": 500000,
                "rope_scaling": OLDER_YARN | {"attention_factor": 1.2},
                "layer_types": [SLIDING, FULL, FULL],
            },
        ),
        ("smollm3", {"rope_scaling": OLDER_YARN, "no_rope_layer_interval": 2}),
        ("granite", {"rope_scaling": None}),
        ("phi3", {"partial_rotary_factor": 0.75, "rope_scaling": OLDER_LONGROPE | {"type": "longrope"}}),
        ("phi3", {"rope_scaling": None}),
        ("qwen3_5_text", {"partial_rotary_factor": 0.5, "full_attention_interval": 2}),
    ],
)
def test_a_config_as_transformers_4_writes_it(tmp_path, name, keys):
    problem, settings = family_problem(name, tmp_path), settings_of(name)
    for newer in ("rope_parameters", "layer_types", "no_rope_layers"):
        settings.pop(newer, None)
    settings |= {"rope_theta": 23.0, "torch_dtype": "float32", "transformers_version": "4.55.0"} | keys
    (tmp_path / "model/config.json").write_text(json.dumps(settings))
    problem.model = load(tmp_path / "model")
    metrics = train(problem, {"train.steps": 2})
    assert metrics["loss"][0] == pytest.approx(problem.backward(1), rel=1e-5)
    norm = torch.nn.utils.clip_grad_norm_(problem.model.parameters(), 1.0).item()
    assert metrics["grad_norm"][0] == pytest.approx(norm, rel=1e-4)
    check_export_of_step(problem, 1, metrics)


def test_partial_rope_as_transformers_saves_it(tmp_path):
    """It writes its default beside the value in rope_parameters, which is the one that counts."""
    problem = family_problem("qwen3_5_text", tmp_path, partial_rotary_factor=0.25)
    problem.model = load(tmp_path / "model")
    assert len(problem.model.model.rotary_emb.inv_freq) == 3
    assert train(problem, {"train.steps": 1})["loss"][0] == pytest.approx(problem.backward(1), rel=1e-5)


def check_export_of_step(problem, step, metrics):
    """It has the loss of the next step."""
    tessera("export", checkpoint_path(problem.run, step), problem.run.with_name("export"))
    problem.model = load(problem.run.with_name("export"))
    assert problem.backward(step + 1) == pytest.approx(metrics["loss"][step], rel=1e-5)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("ministral", "phi3-short", "qwen2")])
def test_a_config_alone_trains_from_scratch(tmp_path, name):
    problem = family_problem(name, tmp_path, initializer_range=0.2)
    source = problem.model
    (tmp_path / "model/model.safetensors").unlink()
    metrics = train(problem, {"train.steps": 2})
    weights = read_tensors(checkpoint_path(problem.run, 1))
    assert weights["model.embed_tokens.weight"].std() == pytest.approx(0.2, rel=0.05)
    check_export_of_step(problem, 1, metrics)
    source.load_state_dict(problem.model.state_dict())
    assert relative_error(logits_of(problem.model, problem), logits_of(source, problem)) < 1e-6


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("mistral", {"window": 5}),
        ("ministral", {"family": "mistral", "window": 5, "layer_types": "sliding, full"}),
        ("gemma3_text", {"family": "gemma3", "layers": 6, "window": 5, "query_scalar": 7, "logit_cap": 2.5}),
        ("gemma3_text", {"family": "gemma3", "window": 0}),
        ("olmo2", {"attention_bias": True, "activation": "relu"}),
        ("olmo3", {"window": 5, "rope_scaling": "yarn", "rope_factor": 2, "rope_original_context": 8}),
        ("smollm3", {"mlp_bias": True}),
        ("mixtral", {"family": "llama", "experts": 4, "active_experts": 2, "ffn_width": 20}),
        (
            "qwen3_moe",
            {
                "family": "llama",
                "qk_norm": True,
                "experts": 4,
                "active_experts": 2,
                "expert_layers": [0, 1],
                "expert_width": 20,
            },
        ),
        ("olmoe", {"kv_heads": 6, "experts": 5, "active_experts": 1, "expert_width": 12, "ffn_width": None}),
        (
            "qwen3_5_moe_text",
            {
                "family": "qwen3_5",
                "linear_key_width": 4,
                "linear_value_width": 4,
                "experts": 3,
                "active_experts": 2,
                "expert_width": 12,
            },
        ),
        ("granite", {"embedding_multiplier": 3, "residual_multiplier": 0.6, "logit_divisor": 1.7}),
        (
            "phi3",
            {
                "rope_fraction": 0.5,
                "rope_scaling": "longrope",
                "rope_factor": 3,
                "rope_original_context": 8,
                "rope_short_factors": [1.1, 1.4],
                "rope_long_factors": [1.6, 2.7],
            },
        ),
        (
            "qwen3_5_text",
            {
                "family": "qwen3_5",
                "linear_key_heads": 2,
                "linear_value_heads": 4,
                "linear_key_width": 10,
                "linear_value_width": 7,
            },
        ),
    ],
)
def test_a_deck_alone_trains_from_scratch(tmp_path, model_type, keys):
    """With no folder to start from, the whole of config.json is Tessera's own work."""
    problem = family_problem(model_type, tmp_path)
    sizes = {"layers": 4, "width": 48, "heads": 6, "kv_heads": 2, "ffn_width": 67, "vocab_size": VOCABULARY}
    keys = {"family": model_type, "init_from": None, "init_std": 0.2} | sizes | keys
    metrics = train(problem, {f"model.{key}": value for key, value in keys.items()} | {"train.steps": 3})
    check_export_of_step(problem, 2, metrics)
    assert problem.model.config.model_type == model_type


@pytest.mark.parametrize(
    ("name", "keys", "named"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_parameters": {FULL: YARN, SLIDING: YARN}}, "sliding_attention.rope_type"),
        ("olmo3", {"rope_parameters": {FULL: YARN, SLIDING: YARN}}, "sliding_attention.rope_type"),
        ("granite", {"hidden_act": "mish"}, "hidden_act"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("olmoe", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("qwen3_moe", {"mlp_only_layers": [-1]}, "mlp_only_layers"),
        ("mistral", {"partial_rotary_factor": 0.4}, "partial_rotary_factor"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(tmp_path, name, keys, named):
    problem = family_problem(name, tmp_path)
    (tmp_path / "model/config.json").write_text(json.dumps(settings_of(name) | keys))
    assert named in tessera("train", write_deck(tmp_path / "deck.ini", problem.keys), status=2).stderr


# By the name of the deck in inputs/. What is left out is at transformers' default.
LARGE_MODELS = {
    "mistral-7b": {"model_type": "mistral", "max_position_embeddings": 32768, "rms_norm_eps": 1e-5},
    "gemma3-27b": {
        "model_type": "gemma3",
        "text_config": {
            "model_type": "gemma3_text",
            "num_hidden_layers": 62,
            "hidden_size": 5376,
            "num_attention_heads": 32,
            "num_key_value_heads": 16,
            "head_dim": 128,
            "intermediate_size": 21504,
            "query_pre_attn_scalar": 168,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "sliding_window": 1024,
        },
    },
    "qwen3.5-9b": {"model_type": "qwen3_5", "text_config": {"model_type": "qwen3_5_text", "rope_theta": 1e7}},
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True},
}


@pytest.mark.parametrize("name", LARGE_MODELS)
def test_plan_counts_the_parameters_of_large_models(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(LARGE_MODELS[name]))
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
        expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    keys = {"model.init_from": tmp_path, "data.train": "absent.h5", "data.sequence_length": 4096, "train.steps": 1}
    # With the layout pinned there is little to search.
    line = [f"parallel.cluster={ROOT / 'inputs/clusters/dgx-h100.ini'}", "train.batch_size=64", "parallel.tensor=1"]
    line += ["parallel.pipeline=1", "parallel.microbatch_size=1", "--ranks", 64]
    for deck in (write_deck(tmp_path / "deck.ini", keys), ROOT / f"inputs/{name}.ini"):
        assert tessera_json("plan", deck, *line)["parameters"] == expected


def test_an_adapter_that_peft_cannot_hold_is_not_exported(tmp_path):
    problem = family_problem("qwen3_5_text", tmp_path)
    train(problem, {"lora.rank": 2, "lora.also_train": "*A_log", "train.steps": 1})
    assert "export without --adapter" in tessera("export", problem.run, tmp_path / "out", "--adapter", status=2).stderr
