"""The worked example in docs/internals/architecture.md is code that exists."""

import re

from harness import ROOT

SOURCES = ("include/tessera/kernels/elementwise.hpp", "src/ops/gelu.cpp", "tests/unit/ops/ops_test.cpp")


def test_the_listings_are_the_source():
    listings = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/internals/architecture.md").read_text(), re.DOTALL)
    source = "".join((ROOT / file).read_text() for file in SOURCES)
    assert listings
    assert [listing for listing in listings if listing not in source] == []
