"""Awkward tiny models on unevenly masked data, for tests that compare whole runs."""

import numpy as np

from harness import checkpoint_path, read_tensors, write_deck, write_tokens

SEQUENCE, VOCABULARY = 17, 101
STATE_GROUPS = ("parameters", "optimizer/first_moment", "optimizer/second_moment")

MODELS = {
    "gpt2": {"model.family": "gpt2", "model.context_length": 20},
    "llama": {"model.family": "llama", "model.kv_heads": 2},
    "qwen": {"model.family": "llama", "model.kv_heads": 1, "model.qkv_bias": True, "model.tie_embeddings": True},
}


def write_samples(path, count, seed):
    """Each sample has its own share of scored targets, and some have none."""
    random = np.random.default_rng(seed)
    share = np.repeat(random.choice([0.0, 0.1, 0.5, 1.0], count + 1), SEQUENCE)[SEQUENCE - 1 :]
    return write_tokens(path, random.integers(VOCABULARY, size=share.size), random.random(share.size) < share)


def random_chats(count, longest, seed):
    """Documents of 3 to `longest` tokens, each with an unscored prompt and a scored reply."""
    random = np.random.default_rng(seed)
    lengths = random.integers(3, longest + 1, size=count)
    return [(random.integers(VOCABULARY, size=n), np.arange(n) >= random.integers(2, n)) for n in lengths]


def random_pairs(count, longest, seed):
    """Each pair's two documents, which share their prompt."""
    random, documents = np.random.default_rng(seed), []
    for _ in range(count):
        prompt = random.integers(VOCABULARY, size=random.integers(2, longest // 2))
        for length in random.integers(prompt.size + 1, longest + 1, size=2):
            reply = random.integers(VOCABULARY, size=length - prompt.size)
            documents.append((np.concatenate([prompt, reply]), np.arange(length) >= prompt.size))
    return documents


def tiny_deck(folder, model="llama", **keys):
    """A deck with dropout and active clipping. Its 31 samples make step 5 cross into the second epoch."""
    base = {
        "run.directory": folder / "run",
        "run.device": "cpu",
        "run.threads": 1,
        "model.layers": 3,
        "model.width": 48,
        "model.heads": 6,
        "model.ffn_width": 100,
        "model.vocab_size": VOCABULARY,
        "model.init_std": 0.1,
        "model.dropout": 0.1,
        "data.train": write_samples(folder / "train.h5", 31, 1),
        "data.validation": write_samples(folder / "validation.h5", 13, 2),
        "data.sequence_length": SEQUENCE,
        "train.steps": 5,
        "train.batch_size": 7,
        "optimizer.learning_rate": 0.01,
        "optimizer.epsilon": 1e-5,
        "optimizer.weight_decay": 0.1,
        "optimizer.clip_norm": 0.5,
    }
    return write_deck(folder / "tiny.ini", base | MODELS[model] | keys)


def read_state(run, step):
    """The weights and AdamW's moments, by group and name."""
    file = checkpoint_path(run, step)
    return {(group, name): values for group in STATE_GROUPS for name, values in read_tensors(file, group).items()}


def assert_same_bits(state, expected):
    assert state.keys() == expected.keys()
    assert [name for name in state if state[name].tobytes() != expected[name].tobytes()] == []
