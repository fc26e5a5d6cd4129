"""`tessera keys`, and the reference page that it generates."""

from harness import ROOT, tessera, tessera_json


def test_the_reference_page_is_current() -> None:
    page = (ROOT / "docs/reference/deck.md").read_text()
    assert page.split("\n## Keys\n\n")[1] == tessera("keys", "--markdown").stdout, (
        "replace what follows '## Keys' in docs/reference/deck.md with the output of `tessera keys --markdown`"
    )


def test_text_and_json_list_the_same_keys() -> None:
    keys = {key["name"]: key for key in tessera_json("keys")["keys"]}
    assert list(keys) == [line for line in tessera("keys").stdout.splitlines() if "." in line and " " not in line]
    rate = keys["optimizer.learning_rate"]
    assert (rate["type"], rate["default"], rate["restart"]) == ("number", "3e-4", "mathematics")
    assert keys["model.width"]["default"] is None
    assert keys["model.kv_heads"]["derived_default"] == "heads"
