"""Muon against torch.optim.Muon, whose iteration is always in bf16, and against that iteration in fp32."""

import numpy as np
import pytest
import torch

from harness import checkpoint_path, read_metrics, read_tensors, relative_error, tessera, write_deck
from tiny_models import STEPS, make_problem

RATE, DECAY, MOMENTUM = 0.02, 0.07, 0.95
KEYS = {
    "optimizer.type": "muon",
    "optimizer.learning_rate": RATE,
    "optimizer.weight_decay": DECAY,
    "optimizer.schedule": "constant",
    "optimizer.beta1": 0.7,
    "optimizer.beta2": 0.9,
    "optimizer.epsilon": 1e-3,
    "optimizer.clip_norm": 1,
}


class WideMuon(torch.optim.Optimizer):
    def __init__(self, matrices):
        super().__init__(matrices, {})

    @torch.no_grad()
    def step(self):
        for matrix in self.param_groups[0]["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            momentum.lerp_(matrix.grad, 1 - MOMENTUM)
            x = matrix.grad.lerp(momentum, MOMENTUM)
            x /= x.norm()
            for _ in range(5):
                gram = x @ x.T
                x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
            matrix.mul_(1 - RATE * DECAY).sub_(x, alpha=RATE * 0.2 * max(matrix.shape) ** 0.5)


def torch_muon(matrices):
    return torch.optim.Muon(matrices, lr=RATE, weight_decay=DECAY, momentum=MOMENTUM, adjust_lr_fn="match_rms_adamw")


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [("gpt2-tied", None, []), ("llama-untied", 3, []), ("qwen2-tied", 2, ["parallel.tensor=2"])],
)
def test_five_steps_match_the_iteration_in_fp32(tmp_path, name, ranks, layout):
    problem = make_problem(name, tmp_path)
    tessera("train", write_deck(tmp_path / "deck.ini", problem.keys | KEYS), *layout, ranks=ranks)

    first, named = problem.weights(), dict(problem.model.named_parameters())
    hidden = {key for key, tensor in named.items() if tensor.dim() == 2 and (".h." in key or ".layers." in key)}
    groups = [
        {"params": [p for key, p in named.items() if key not in hidden and p.dim() == dim], "weight_decay": decay}
        for dim, decay in [(2, DECAY), (1, 0)]
    ]
    optimizers = [WideMuon([named[key] for key in hidden]), torch.optim.AdamW(groups, RATE, (0.7, 0.9), 1e-3)]
    for step in range(1, STEPS + 1):
        assert read_metrics(problem.run)["loss"][step - 1] == pytest.approx(problem.backward(step), rel=1e-5)
        torch.nn.utils.clip_grad_norm_(named.values(), 1)
        for optimizer in optimizers:
            optimizer.step()

    found = read_tensors(checkpoint_path(problem.run, STEPS))
    for key, last in problem.weights().items():
        assert relative_error(found[key] - first[key], last - first[key]) < 1e-4, key


@pytest.mark.parametrize("name", ["gpt2-tied", "llama-untied"])
def test_bf16_updates_are_as_close_to_that_as_those_of_torch(tmp_path, capsys, name):
    problem = make_problem(name, tmp_path)
    tessera("train", write_deck(tmp_path / "deck.ini", problem.keys | KEYS), "run.precision=bf16")
    momenta = [read_tensors(checkpoint_path(problem.run, s), "optimizer/muon_momentum") for s in range(1, STEPS + 1)]
    first, last = problem.weights(), read_tensors(checkpoint_path(problem.run, STEPS))

    def update(key, make_optimizer):
        """From Tessera's own gradients, which its momenta give."""
        matrix, before = torch.nn.Parameter(torch.tensor(first[key])), 0
        optimizer = make_optimizer([matrix])
        for momentum in momenta:
            matrix.grad = torch.tensor((momentum[key] - MOMENTUM * before) / (1 - MOMENTUM))
            optimizer.step()
            before = momentum[key]
        return matrix.detach().numpy() - first[key]

    ours, theirs = np.transpose(
        [
            [
                relative_error(found, update(key, WideMuon))
                for found in (last[key] - first[key], update(key, torch_muon))
            ]
            for key in momenta[0]
        ]
    )
    with capsys.disabled():
        print(f"\n{name}: Muon's bf16 error is {ours.mean():.4f}, and torch's {theirs.mean():.4f}")
    assert min(ours) > 1e-3, "these updates were not computed in bf16"
    assert max(ours / theirs) < 1.1
