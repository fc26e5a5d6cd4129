"""Reads and writes network.ini, the deck fragment that describes the network of an imported or exported folder."""

import re
from dataclasses import dataclass
from pathlib import Path

from networks.layer_table import LISTS, NAME_LISTS, WITHOUT_INPUTS, complete_keys, stored_names

WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": None}
# One item of a list, up to a comma, a comment or the end of the line.
ITEM = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*?))(?:\s*(,)|\s+[#;].*|\s*$)""")

Section = dict[str, list[str]]


@dataclass
class Layer:
    name: str
    type: str
    inputs: list[str]
    keys: dict[str, object]  # Defaults may be left out. None is the deck's `none`.


@dataclass
class Description:
    layers: list[Layer]
    input_shape: list[int]
    target_shape: list[int]  # Empty for a scalar.
    norm_epsilon: float = 1e-5
    fixed_grid: bool = False
    loss: str | None = None


def value_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(value_text, value)) or "none"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    text = str(value)
    if text == text.strip() and not re.search(r"""[,#;"']""", text):
        return text
    if "\n" in text or ('"' in text and "'" in text):
        raise ValueError(f"a deck cannot hold the name {text!r}")
    return f"'{text}'" if '"' in text else f'"{text}"'


def write_description(description: Description) -> str:
    """The text of network.ini."""
    model: dict[str, object] = {"family": "network", "norm_epsilon": description.norm_epsilon}
    if description.fixed_grid:
        model["fixed_grid"] = True
    if description.loss:
        model["loss"] = description.loss
    shapes = {"input_shape": description.input_shape, "target_shape": description.target_shape}
    data: dict[str, object] = {key: shape or "scalar" for key, shape in shapes.items()}
    sections = {"model": model, "data": data}
    for layer in description.layers:
        inputs = {"inputs": layer.inputs} if layer.inputs else {}
        sections[f"layer.{layer.name}"] = {"type": layer.type, **inputs, **layer.keys}
    return "\n".join(
        f"[{name}]\n" + "".join(f"{key} = {value_text(value)}\n" for key, value in keys.items())
        for name, keys in sections.items()
    )


def items_of(text: str) -> list[str]:
    items, place = [], 0
    while match := ITEM.match(text, place):
        items.append(match[1] or match[2] or match[3] or "")
        if not match[4]:
            break
        place = match.end()
    return items


def read_sections(path: Path) -> dict[str, Section]:
    sections: dict[str, Section] = {}
    section = None
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").split("\n"), 1):
        if re.fullmatch(r"\s*([#;].*)?", line):
            continue
        if heading := re.fullmatch(r"\s*\[\s*([^]\s]+)\s*]\s*([#;].*)?", line):
            section = sections.setdefault(heading[1].lower(), {})
        elif section is not None and (setting := re.fullmatch(r"\s*(\w+)\s*=(.*)", line)):
            section[setting[1].lower()] = items_of(setting[2])
        else:
            raise ValueError(f"line {number} is neither a [section] nor one of its keys")
    return sections


def item_value(item: str) -> object:
    for number in (int, float):
        try:
            return number(item)
        except ValueError:
            continue
    return WORDS.get(item.lower(), item.lower())


def key_value(key: str, items: list[str]) -> object:
    values = [item_value(item) for item in items]
    if key in LISTS and values not in (["auto"], [None]):
        return items if key in NAME_LISTS else values
    if len(values) > 1:
        raise ValueError(f"takes one value for {key}")
    return values[0]


def read_layer(name: str, section: Section, earlier: list[str]) -> Layer:
    if "type" not in section:
        raise ValueError("has no type")
    layer_type = section["type"][0].lower()
    inputs = [item.lower() for item in section.get("inputs", ["auto"])]
    if inputs == ["auto"]:
        inputs = [] if layer_type in WITHOUT_INPUTS else earlier[-1:]
    if unknown := [source for source in inputs if source not in earlier]:
        raise ValueError(f"reads {unknown[0]}, which is no earlier layer")
    keys = {key: key_value(key, items) for key, items in section.items() if key not in ("type", "inputs")}
    stored_names(name, layer_type, complete_keys(layer_type, keys))  # Refuses keys that do not suit the type.
    return Layer(name, layer_type, inputs, keys)


def read_shape(data: Section, key: str) -> list[int]:
    if key not in data:
        raise ValueError(f"data.{key} is missing")
    return [] if data[key] == ["scalar"] else [int(size) for size in data[key]]


def description_of(sections: dict[str, Section]) -> Description:
    layers, earlier = [], ["input"]
    for heading, section in sections.items():
        if heading.startswith("layer."):
            try:
                layers.append(read_layer(heading.removeprefix("layer."), section, earlier))
            except ValueError as error:
                raise ValueError(f"[{heading}] {error}") from None
            earlier.append(layers[-1].name)
    if not layers:
        raise ValueError("there is no [layer.NAME] section")
    model = {key: items[0].lower() for key, items in sections.get("model", {}).items()}
    shapes = [read_shape(sections.get("data", {}), key) for key in ("input_shape", "target_shape")]
    fixed_grid = bool(WORDS.get(model.get("fixed_grid", "false")))
    return Description(
        layers, shapes[0], shapes[1], float(model.get("norm_epsilon", 1e-5)), fixed_grid, model.get("loss")
    )


def read_description(path: Path) -> Description:
    """Raises ValueError, with the file's name, for one that describes no network."""
    try:
        return description_of(read_sections(Path(path)))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
