"""A multimodal folder trains as its text model, and its export loads as the folder did."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

from harness import checkpoint_path, relative_error, tessera, write_deck
from tiny_families import (
    check_adapter_is_read,
    check_lora,
    load,
    logits_of,
    randomized,
    sequence_for,
    settings_of,
    take_steps,
    train,
    trained_tensors,
)
from tiny_models import VOCABULARY, problem_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|tied|embedding).*")

MULTIMODAL = transformers.AutoModelForImageTextToText
TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4}
LAYERED_TOWER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
# The text model, and the other keys. The tokens that stand for images never occur in the text.
TYPES = {
    "gemma3": ("gemma3_text", {"vision_config": LAYERED_TOWER, "mm_tokens_per_image": 4}),
    "mistral3": ("mistral", {"vision_config": LAYERED_TOWER | {"head_dim": 8}, "image_token_index": VOCABULARY}),
    "qwen3_5": (
        "qwen3_5_text",
        {"vision_config": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 42, "num_position_embeddings": 16}},
    ),
}
TYPES["qwen3_5_moe"] = ("qwen3_5_moe_text", TYPES["qwen3_5"][1])
# The prefixes in published folders of gemma3 and mistral3, by those of the modules.
OLDER_PREFIXES = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.": "",
}
PROCESSOR_FILES = {"preprocessor_config.json": '{"size": 16}\n', "processor_config.json": '{"image_seq_length": 4}\n'}
TEXT_PROJECTIONS = r".*language_model.*_proj(_[a-z]+)?"


def older_name(name):
    prefix = next(prefix for prefix in OLDER_PREFIXES if name.startswith(prefix))
    return OLDER_PREFIXES[prefix] + name.removeprefix(prefix)


def is_text(name):
    return "language_model." in name or name.startswith("lm_head.")


def stored_tensors(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in safetensors.torch.load(file.read_bytes()).items()}


def multimodal_problem(model_type, folder, spelling="modules", tied=True):
    """`spelling` is that of the stored names: "modules" or "older"."""
    text, keys = TYPES[model_type]
    text_config = settings_of(text) | {"tie_word_embeddings": tied}
    text_config.pop("final_logit_softcapping", None)
    config = transformers.AutoConfig.for_model(model_type, text_config=text_config, tie_word_embeddings=tied, **keys)
    model = randomized(MULTIMODAL.from_config(config))
    problem = problem_of(model, folder, sequence=sequence_for(text))
    for name, contents in PROCESSOR_FILES.items():
        (folder / "model" / name).write_text(contents)
    # The other tensors are in a type that no export of the text model has.
    tensors = {name: p.detach() if is_text(name) else p.detach().half() for name, p in model.named_parameters()}
    if model_type == "qwen3_5":
        tensors |= {
            "mtp.fc.weight": torch.randn(42, 84).bfloat16(),
            "mtp.layers.0.input_layernorm.weight": torch.randn(42),
        }
    if spelling == "older":
        tensors = {older_name(name): tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model/model.safetensors", {"format": "pt"})
    return problem


def check_others_are_untouched(export, source):
    exported = stored_tensors(export)
    assert exported.keys() == source.keys()
    others = [name for name in source if not is_text(name)]
    assert len(others) > 10
    for name in others:
        assert exported[name].dtype == source[name].dtype, name
        assert torch.equal(exported[name].view(torch.uint8), source[name].view(torch.uint8)), name
    for name, contents in PROCESSOR_FILES.items():
        assert (export / name).read_text() == contents


@pytest.mark.parametrize(
    ("model_type", "spelling", "tied", "layout"),
    [
        ("gemma3", "older", True, None),
        ("gemma3", "modules", False, "tensor"),
        ("gemma3", "older", False, None),
        ("mistral3", "older", False, "pipeline"),
        ("mistral3", "modules", True, None),
        ("qwen3_5", "modules", False, "tensor"),
        ("qwen3_5", "modules", True, None),
        ("qwen3_5_moe", "modules", False, "expert"),
    ],
)
def test_five_steps_and_an_export_without_the_source(tmp_path, model_type, spelling, tied, layout):
    problem = multimodal_problem(model_type, tmp_path, spelling, tied)
    source, config = stored_tensors(tmp_path / "model"), json.loads((tmp_path / "model/config.json").read_text())
    train(problem, layout=layout)
    take_steps(problem).check(problem.run)
    assert len(list(problem.run.glob("checkpoints/others-*.safetensors"))) == 1

    shutil.rmtree(tmp_path / "model")
    tessera("export", problem.run, tmp_path / "export")
    check_others_are_untouched(tmp_path / "export", source)
    assert json.loads((tmp_path / "export/config.json").read_text()) == config
    exported = load(tmp_path / "export", MULTIMODAL)
    assert relative_error(logits_of(exported, problem), logits_of(problem.model, problem)) < 1e-4
    tessera("export", problem.run, tmp_path / "bf16", "--dtype", "bf16")
    check_others_are_untouched(tmp_path / "bf16", source)


def test_a_logit_cap_that_the_multimodal_class_ignores_is_refused(tmp_path):
    problem, file = multimodal_problem("gemma3", tmp_path), tmp_path / "model/config.json"
    config = json.loads(file.read_text())
    config["text_config"]["final_logit_softcapping"] = 2.5
    file.write_text(json.dumps(config))
    assert torch.equal(logits_of(load(file.parent, MULTIMODAL), problem), logits_of(problem.model, problem))
    deck = write_deck(tmp_path / "deck.ini", problem.keys)
    assert "final_logit_softcapping" in tessera("train", deck, status=2).stderr


def test_a_moved_checkpoint_names_the_file_that_it_lacks(tmp_path):
    problem = multimodal_problem("gemma3", tmp_path)
    train(problem, {"train.steps": 1})
    (others,) = problem.run.glob("checkpoints/others-*.safetensors")
    moved = shutil.copy(checkpoint_path(problem.run, 1), tmp_path)
    assert others.name in tessera("export", moved, tmp_path / "export", status=2).stderr
    shutil.copy(others, tmp_path)
    tessera("export", moved, tmp_path / "export")
    check_others_are_untouched(tmp_path / "export", stored_tensors(tmp_path / "model"))


@pytest.mark.parametrize(
    ("model_type", "spelling", "layout"), [("gemma3", "older", None), ("qwen3_5", "modules", "pipeline")]
)
def test_lora_takes_pefts_steps(tmp_path, model_type, spelling, layout):
    problem = multimodal_problem(model_type, tmp_path, spelling)
    check_lora(problem, TEXT_PROJECTIONS, {}, layout, MULTIMODAL)
    check_others_are_untouched(tmp_path / "merged", stored_tensors(tmp_path / "model"))
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "model", MULTIMODAL), tmp_path / "adapter")
    assert all(is_text(name) for name, _ in adapted.named_parameters() if "lora_" in name)
    check_adapter_is_read(problem, tmp_path / "adapter")


def test_an_adapter_that_peft_saved_is_read(tmp_path):
    problem = multimodal_problem("gemma3", tmp_path, "older")
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=TEXT_PROJECTIONS)
    problem.model = peft.get_peft_model(load(tmp_path / "model", MULTIMODAL), config).eval()
    for tensor in trained_tensors(problem.model).values():
        torch.nn.init.normal_(tensor, std=0.1)
    problem.model.save_pretrained(tmp_path / "adapter")
    check_adapter_is_read(problem, tmp_path / "adapter")


@pytest.mark.parametrize("model_type", TYPES)
def test_a_config_alone_gives_a_text_model(tmp_path, model_type):
    problem = multimodal_problem(model_type, tmp_path)
    (tmp_path / "model/model.safetensors").unlink()
    metrics = train(problem, {"train.steps": 2, "model.init_std": 0.2})
    tessera("export", checkpoint_path(problem.run, 1), tmp_path / "export")
    problem.model = load(tmp_path / "export")
    assert problem.model.config.model_type == TYPES[model_type][0]
    assert problem.backward(2) == pytest.approx(metrics["loss"][1], rel=1e-5)
