"""Tessera builds and works with the other MPI, HDF5, CUDA and processor that sites have."""

import os
import subprocess
import sys
from pathlib import Path

from harness import ROOT, TESSERA

BUILDS = TESSERA.parent.parent
CACHE = Path(os.environ.get("TESSERA_CACHE", Path.home() / ".cache/tessera"))


def run(*command, **environment):
    options = {"cwd": ROOT, "env": os.environ | environment, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run([*map(str, command)], stdout=subprocess.PIPE, check=False, **options)
    assert result.returncode == 0, result.stdout[-8000:]
    return result.stdout


def build(name, *settings, **environment):
    run("make", f"BUILD={BUILDS / name}", *settings, MAKEFLAGS="", MAKELEVEL="0", **environment)
    return BUILDS / name / "bin/tessera"


def fetched(name, make):
    """A folder in the cache, which is complete if it has this file."""
    folder = CACHE / name
    if not (folder / "complete").exists():
        run("rm", "-rf", folder)
        make(folder)
        (folder / "complete").touch()
    return folder


def test_mpich_and_serial_hdf5_pass_the_layout_and_restart_tests():
    executable = build("mpich", "MPICC=mpicc.mpich", "HDF5=hdf5-serial", "CUDA=no")
    assert "MPICH" in run(executable, "--version")
    assert "libmpi.so" not in run("ldd", executable)
    files = [f"tests/system/test_{name}.py" for name in ("layouts", "restart")]
    # MPICH's ranks never yield their core, and there are more of them than cores.
    yielding = BUILDS / "mpich/yielding.so"
    run("g++", "-shared", "-fPIC", Path(__file__).with_name("yielding_ucx.cpp"), "-o", yielding)
    launcher = f"mpirun.mpich -genv LD_PRELOAD {yielding}"
    print(run(sys.executable, "-m", "pytest", "-q", *files, TESSERA=str(executable), TESSERA_MPIRUN=launcher))


def test_the_cuda_back_end_compiles_with_cuda_12_4():
    packages = ["cuda-version=12.4", "cuda-nvcc-impl", "cuda-nvrtc-dev", "libcublas-dev", "cudnn=9", "nccl"]
    create = ["micromamba", "create", "--yes", "--override-channels", "--channel=conda-forge"]
    toolkit = fetched("cuda-12.4", lambda folder: run(*create, f"--prefix={folder}", *packages))
    executable = build("cuda-12", f"NVCC={toolkit}/bin/nvcc")
    rows = dict(line.split("  ", 1) for line in run(executable, "--version").splitlines()[1:])
    assert "cuda" in rows["back ends"]
    assert rows["CUDA"].strip().startswith("12.4")


def test_aarch64_passes_the_self_test_and_the_check():
    packages = "libmpich-dev,libhdf5-dev,libfmt-dev,libxxhash-dev,coinor-libcbc-dev,libdnnl-dev,nlohmann-json3-dev"
    suite = run("sh", "-c", ". /etc/os-release && echo $VERSION_CODENAME").strip()
    extract = ["mmdebstrap", "--variant=extract", "--arch=arm64", f"--include={packages},libboost-program-options-dev"]
    root = fetched(f"arm64-{suite}", lambda folder: run(*extract, suite, folder))
    libraries = root / "usr/lib/aarch64-linux-gnu"
    executable = build(
        "aarch64",
        "CXX=aarch64-linux-gnu-g++",
        "AR=aarch64-linux-gnu-ar",
        "MPI=mpich",
        "CUDA=no",
        f"CPPFLAGS=-idirafter {root}/usr/include",
        f"LDFLAGS=-Wl,--sysroot={root} -L{libraries}/blas -L{libraries}/lapack -Wl,--allow-shlib-undefined",
        PKG_CONFIG_LIBDIR=f"{libraries}/pkgconfig",
        PKG_CONFIG_SYSROOT_DIR=str(root),
        PKG_CONFIG_SYSTEM_INCLUDE_PATH=f"{root}/usr/include",
    )
    emulated = ["qemu-aarch64", "-L", root, "-E", f"LD_LIBRARY_PATH={libraries}/blas:{libraries}/lapack", executable]
    assert " passed, 0 failed" in run(*emulated, "selftest", "--sizes", "awkward")
    assert "check   passed" in run(*emulated, "check", "inputs/demo.ini", "run.threads=1")
