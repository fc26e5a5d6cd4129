"""Runs the executable as a user would, and reads and writes its files."""

import csv
import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import ArrayLike

ROOT = Path(__file__).resolve().parent.parent
TESSERA = Path(os.environ.get("TESSERA", ROOT / "build/bin/tessera")).resolve()


def on_the_workers_core() -> list[str]:
    """A wrapper that keeps the jobs of pytest-xdist's workers apart.

    A waiting rank yields its core. Among its own job it soon has it back; beside other work it loses a time slice.
    """
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    if worker is None:
        return []
    cores = sorted(os.sched_getaffinity(0))
    core = cores[int(worker.removeprefix("gw")) % len(cores)]
    return ["env", "SLURM_CPUS_ON_NODE=1", "taskset", "--cpu-list", str(core)]  # An allocation, not a narrow binding.


# Tests run as root in containers, with more ranks than cores.
MPIRUN = [*on_the_workers_core(), "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
MPIRUN += ["--mca", "mpi_yield_when_idle", "1"]
if "TESSERA_MPIRUN" in os.environ:  # For an executable that is built with another MPI.
    MPIRUN = [*on_the_workers_core(), *os.environ["TESSERA_MPIRUN"].split()]
# Looking for a network fabric adds 0.2 s to every launch, and threads that spin crawl on a busy machine.
DEFAULT_ENVIRONMENT = {"OMPI_MCA_pml": "ob1", "OMP_WAIT_POLICY": "passive"}
# A wrapper under which file permissions bind root too.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


def start(
    *arguments: object,
    ranks: int | None = None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    wrapper: Sequence[str] = (),
) -> subprocess.Popen[str]:
    """Starts `tessera ARGUMENTS`, under mpirun if `ranks` is given, with `env` added to the environment."""
    launcher = [*MPIRUN, "-n", str(ranks)] if ranks else []
    return subprocess.Popen(
        [*wrapper, *launcher, str(TESSERA), *map(str, arguments)],
        cwd=cwd,
        env={**DEFAULT_ENVIRONMENT, **os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )


def finish(process: subprocess.Popen[str], status: int = 0, timeout: float = 120) -> subprocess.CompletedProcess[str]:
    """Waits for a started command and asserts its exit status."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.terminate()  # Unlike a kill, this lets mpirun take its ranks with it.
        try:
            stdout, stderr = process.communicate(timeout=10)
        finally:
            process.kill()
        raise AssertionError(f"{process.args} was still running after {timeout} s\n{stdout}\n{stderr}") from None
    assert process.returncode == status, f"{process.args} gave {process.returncode}, not {status}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def tessera(
    *arguments: object,
    ranks: int | None = None,
    status: int = 0,
    timeout: float = 120,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    wrapper: Sequence[str] = (),
) -> subprocess.CompletedProcess[str]:
    """Runs `tessera ARGUMENTS` to its end and asserts its exit status."""
    return finish(start(*arguments, ranks=ranks, cwd=cwd, env=env, wrapper=wrapper), status, timeout)


def tessera_json(*arguments: object, ranks: int | None = None, timeout: float = 120) -> Any:
    """The document that `tessera ARGUMENTS --json` prints."""
    return json.loads(tessera(*arguments, "--json", ranks=ranks, timeout=timeout).stdout)


def deck_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(deck_value, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def write_deck(path: Path, keys: Mapping[str, object]) -> Path:
    """Writes keys such as {"train.steps": 5} as a deck, leaving out those whose value is None."""
    sections: dict[str, str] = {}
    for name, value in keys.items():
        if value is not None:
            section, key = name.rsplit(".", 1)
            sections[section] = sections.get(section, f"[{section}]\n") + f"{key} = {deck_value(value)}\n"
    path.write_text("\n".join(sections.values()))
    return path


def write_tokens(path: Path, tokens: ArrayLike, loss_mask: ArrayLike | None = None) -> Path:
    """Writes an HDF5 token file."""
    with h5py.File(path, "w") as file:
        file["tokens"] = np.asarray(tokens)
        if loss_mask is not None:
            file["loss_mask"] = np.asarray(loss_mask, dtype=np.uint8)
    return path


def write_documents(path: Path, documents: Sequence[tuple[ArrayLike, ArrayLike]], pairs: bool = False) -> Path:
    """Writes an HDF5 token file of documents, each given as its tokens and their loss mask."""
    write_tokens(path, *(np.concatenate([np.asarray(document[part]) for document in documents]) for part in (0, 1)))
    with h5py.File(path, "a") as file:
        file["document_offsets"] = np.cumsum([0, *(np.size(tokens) for tokens, _ in documents)])
        if pairs:
            file["pairs"] = len(documents) // 2
    return path


def read_metrics(run: Path) -> dict[str, np.ndarray]:
    """The columns of a run's metrics.csv, with NaN for an empty cell."""
    with (run / "metrics.csv").open(newline="") as file:
        reader = csv.DictReader(file)
        rows = list(reader)
        return {name: np.array([float(row[name] or "nan") for row in rows]) for name in reader.fieldnames or ()}


def read_summary(run: Path) -> Any:
    return json.loads((run / "summary.json").read_text())


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}.h5"


def read_tensors(checkpoint: Path, group: str = "parameters") -> dict[str, np.ndarray]:
    """The tensors in one group of a checkpoint, by name."""
    with h5py.File(checkpoint) as file:
        return {name: dataset[...] for name, dataset in file[group].items()}


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """|actual - expected| / |expected| in the L2 norm; infinite where either holds a NaN, so that max() keeps it."""
    found, wanted = np.asarray(actual, dtype=np.float64), np.asarray(expected, dtype=np.float64)
    assert found.shape == wanted.shape, f"shape {found.shape}, not {wanted.shape}"
    error = np.linalg.norm(found - wanted) / max(np.linalg.norm(wanted), 1e-100)
    return float(error) if np.isfinite(error) else np.inf
