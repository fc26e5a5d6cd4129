"""`make install`'s files, the version, and how the Makefile finds a site's libraries."""

import os
import re
import shutil
import subprocess

import pytest

from harness import DEFAULT_ENVIRONMENT, ROOT, TESSERA, read_metrics, tessera


def install(prefix, **environment):
    subprocess.run([ROOT / "scripts/install.sh", TESSERA, prefix], env=os.environ | environment, check=True)


def test_the_installed_demo_is_the_checkouts_and_runs_anywhere(tmp_path):
    prefix = tmp_path / "my apps, #1 & [é]"
    install(prefix)
    short = ["train.steps=2", "train.batch_size=2", "data.validation=none"]
    command = [prefix / "bin/tessera", "train", prefix / "share/tessera/inputs/demo.ini", *short]
    subprocess.run(command, cwd=tmp_path, env=DEFAULT_ENVIRONMENT | os.environ, check=True)
    tessera("train", "inputs/demo.ini", *short, f"run.directory={tmp_path / 'checkout'}", cwd=ROOT)
    assert read_metrics(tmp_path / "runs/demo")["loss"] == pytest.approx(read_metrics(tmp_path / "checkout")["loss"])


def test_staged_files_name_their_final_place(tmp_path):
    install("/opt/my apps", DESTDIR=str(tmp_path))
    examples = tmp_path / "opt/my apps/share/tessera"
    assert '"/opt/my apps/share/tessera/inputs/demo-validation.txt"' in (examples / "inputs/demo.ini").read_text()
    assert r"tessera=${TESSERA:-/opt/my\ apps/bin/tessera}" in (examples / "jobs/cpu.sbatch").read_text()


def test_the_version_names_the_commit_the_back_ends_and_the_libraries():
    first, *rest = tessera("--version", ranks=2).stdout.splitlines()
    rows = dict(re.split(r"  +", line, maxsplit=1) for line in rest)
    assert re.fullmatch(r"tessera \d+\.\d+\.\d+", first)
    known = (ROOT / ".git").exists() and shutil.which("git")
    assert re.fullmatch(r"[0-9a-f]{12,}(-dirty)?" if known else "unknown", rows["commit"])
    assert rows["back ends"].startswith("cpu")
    assert ("cuda" in rows["back ends"]) == ("NCCL" in rows)
    for library in ("MPI", "HDF5", "oneDNN", "CBC", "Boost", "fmt", "nlohmann/json", "xxHash"):
        assert re.search(r"\d+\.\d+\.\d+", rows[library])


def libraries(folder, *settings, **environment):
    """What a checkout with no deps/ would link."""
    (folder / "scripts").symlink_to(ROOT / "scripts")
    command = ["make", "-f", ROOT / "Makefile", "--eval=show: ; @echo $(LIBRARIES)", "show", *settings]
    environment = {"PATH": os.environ["PATH"]} | environment
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True).stdout


def test_a_modules_hdf5_comes_before_the_systems(tmp_path):
    (tmp_path / "hdf5.pc").write_text("Name: hdf5\nDescription:\nVersion: 1.14\nLibs: -L/site/hdf5 -lhdf5\n")
    linked = libraries(tmp_path, PKG_CONFIG_PATH=f"/site/other:{tmp_path}").split()
    assert [word for word in linked if "hdf5" in word] == ["-L/site/hdf5", "-lhdf5"]


def test_mpi_and_hdf5_need_no_pkg_config_file(tmp_path):
    linked = libraries(tmp_path, "MPI=none", "HDF5=none").split()
    assert [word for word in linked if "hdf5" in word or "mpi" in word] == ["-lhdf5", "-lmpi"]


def test_sources_include_what_later_versions_of_fmt_need():
    sources = {file: file.read_text() for top in ("include", "src", "tests") for file in (ROOT / top).rglob("*.[ch]pp")}
    assert [file for file, text in sources.items() if "fmt::join" in text and "<fmt/ranges.h>" not in text] == []


def test_mpi_is_that_of_the_mpicc_on_the_path(tmp_path):
    (tmp_path / "mpicc").write_text("#!/bin/sh\necho gcc -I/site/mpich/include -L/site/mpich/lib -lmpich\n")
    (tmp_path / "mpicc").chmod(0o755)
    linked = libraries(tmp_path, "HDF5=none", PATH=f"{tmp_path}:{os.environ['PATH']}").split()
    assert [word for word in linked if "mpi" in word] == ["-L/site/mpich/lib", "-lmpich"]


@pytest.mark.parametrize(
    ("version", "status"), [("1.8.21", 2), ("1.10.6", 2), ("1.10.11", 0), ("1.12.0", 2), ("1.12.1", 0), ("2.0.0", 0)]
)
def test_the_least_version_of_hdf5_is_checked(tmp_path, version, status):
    (tmp_path / "H5pubconf.h").write_text(f'#define H5_PACKAGE_VERSION "{version}"\n')
    environment = os.environ | {"HDF5": "none", "CPPFLAGS": f"-I{tmp_path}"}
    command = [ROOT / "scripts/setup.sh", "--check", "build"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (result.returncode, "1.10.7" in result.stderr) == (status, status == 2)
