"""A folder of the source may include only itself and the folders before it."""

import re
from collections import Counter
from pathlib import Path

from harness import ROOT

ORDER = """core families deck kernels machine program graph ops optim sharding pipeline models memory lowering
analysis planner comm device storage data checkpoint hub rundir setup selftest
measure execute train report cli""".split()  # noqa: SIM905


def violations(root: Path) -> list[str]:
    """Each include, public or by a relative path, that points to a later folder."""
    found = []
    for base in (root / "src", root / "include/tessera"):
        for file in filter(Path.is_file, base.rglob("*.[ch]*")):
            folder = file.relative_to(base).parts[0]
            assert folder in ORDER, f"{folder} has no place in the order of folders"
            found += [
                f"{file.relative_to(root)} includes {included}"
                for included in re.findall(r'#\s*include\s*["<](?:tessera/|(?:\.\./)+)(\w+)/', file.read_text())
                if included in ORDER[ORDER.index(folder) + 1 :]
            ]
    return found


def test_folders_include_only_earlier_ones():
    assert violations(ROOT) == []


def test_the_architecture_page_lists_the_folders_in_order():
    table = (ROOT / "docs/internals/architecture.md").read_text().split("## Folders")[1].split("##")[0]
    assert re.findall(r"^\| `(\w+)` ", table, re.MULTILINE) == ORDER


def test_no_folder_but_ops_has_more_than_24_sources():
    sources = [file for base in ("src", "include") for file in (ROOT / base).rglob("*.[ch]*")]
    counts = Counter(str(file.parent.relative_to(ROOT)) for file in sources)
    assert {folder for folder, count in counts.items() if count > 24} <= {"src/ops"}


def test_a_later_folder_is_noticed(tmp_path):
    (tmp_path / "src/deck").mkdir(parents=True)
    (tmp_path / "src/deck/a.cpp").write_text(
        '#include "tessera/core/x.hpp"\n#include "tessera/data/y.hpp"\n#include "../cli/z.hpp"\n'
    )
    assert violations(tmp_path) == ["src/deck/a.cpp includes data", "src/deck/a.cpp includes cli"]
