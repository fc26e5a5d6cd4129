"""Decks for the tests of context parallelism on fields."""

from harness import write_deck


def conv(channels, axes=2, **keys):
    return {"type": f"conv{axes}d", "channels": channels, "kernel": 3, "padding": 1, "bias": False} | keys


def write_network(folder, layers, keys):
    keys = {"run.directory": folder / "run", "run.threads": 1, "model.family": "network"} | keys
    keys |= {
        "train.batch_size": 4,
        "train.steps": 3,
        "train.evaluate_every": 2,
        "checkpoint.every_steps": 1,
        "checkpoint.keep": 0,
    }
    keys |= {"optimizer.type": "sgd", "optimizer.momentum": 0.5, "optimizer.learning_rate": 0.05}
    keys |= {f"layer.{name}.{key}": value for name, layer in layers.items() for key, value in layer.items()}
    return write_deck(folder / "network.ini", keys)
