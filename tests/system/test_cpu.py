"""What the CPU back end does with several ranks and under a launcher's binding."""

import os
import socket
import subprocess

import pytest

from harness import DEFAULT_ENVIRONMENT, MPIRUN, TESSERA, tessera

QUICK = ["selftest", "--device", "cpu", "--sizes", "awkward", "--only", "zero"]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    environment = {**DEFAULT_ENVIRONMENT, **os.environ}
    result = subprocess.run([*map(str, command)], env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_the_unit_tests_of_communication_on_three_ranks() -> None:
    unit_tests = TESSERA.with_name("unit-tests")
    if not unit_tests.exists():
        pytest.skip(f"{unit_tests} is not built")
    assert run(*MPIRUN, "-n", 3, unit_tests, "[ranks]").stdout.count("All tests passed") == 3


def test_steps_on_a_mesh_of_three_axes() -> None:
    assert run(*MPIRUN, "-n", 8, TESSERA.with_name("unit-tests"), "[mesh]").stdout.count("All tests passed") == 8


def test_a_narrow_binding_is_reported() -> None:
    unbound = tessera(*QUICK)
    if "CPU, 1 thread" in unbound.stdout:
        pytest.skip("there is only one core")
    bound = run("taskset", "--cpu-list", min(os.sched_getaffinity(0)), TESSERA, *QUICK)
    assert "CPU, 1 thread" in bound.stdout
    assert bound.stderr.count("--bind-to none") == 1


def test_a_small_slurm_allocation_is_not_a_narrow_binding() -> None:
    result = run("env", "SLURM_CPUS_ON_NODE=1", "taskset", "--cpu-list", min(os.sched_getaffinity(0)), TESSERA, *QUICK)
    assert "CPU, 1 thread" in result.stdout
    assert "warning" not in result.stderr


def test_binding_by_openmp_keeps_the_thread_count() -> None:
    def device_line(environment: dict[str, str]) -> str:
        return next(line for line in tessera(*QUICK, env=environment).stdout.splitlines() if "CPU," in line)

    assert device_line({"OMP_PROC_BIND": "true"}) == device_line({})


def test_a_lone_rank_needs_no_folder_that_another_could_remove(tmp_path) -> None:
    shared = tmp_path / f"ompi.{socket.gethostname().split('.')[0]}.{os.geteuid()}/jf.0/1"  # As Open MPI 4 names it.
    shared.parent.mkdir(parents=True)
    shared.touch()
    assert "0 failed" in tessera(*QUICK, env={"TMPDIR": str(tmp_path)}).stdout
