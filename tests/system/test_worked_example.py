"""The worked example in docs/internals/extending.md is code that exists."""

import re

from harness import ROOT


def test_the_listings_are_the_source():
    listings = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/internals/extending.md").read_text(), re.DOTALL)
    files = [file for folder in ("include", "src", "tests/unit") for file in (ROOT / folder).rglob("*.[ch]pp")]
    source = "".join(file.read_text() for file in files)
    assert listings
    assert [listing for listing in listings if listing not in source] == []
