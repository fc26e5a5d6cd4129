"""Reads the pages that `report` writes."""

import base64
import re
import struct
from html.parser import HTMLParser

import numpy as np

from harness import tessera

MARKUP = "<script>a&amp;'\"{0}<b>"
BITMAP = "data:image/bmp;base64,"
COLUMNS = (
    "step,loss,grad_norm,learning_rate,step_seconds,samples_per_second,validation_loss,tokens_per_second,scored_targets"
)


class Page(HTMLParser):
    """The report of one run or several: its elements by the card that they are in, and its text."""

    def __init__(self, *runs, cwd=None, options=()):
        super().__init__()
        self.open, self.card, self.elements, self.texts = [], "", [], []
        self.rows, self.labels = [], {}
        self.result = tessera("report", *runs, *options, cwd=cwd)
        self.source = (cwd / "comparison.html" if runs[1:] else runs[0] / "report.html").read_text()
        self.feed(self.source)
        assert self.open == []
        assert not {tag for _, tag, _ in self.elements} & {"script", "b", "link", "img", "a"}
        attributes = re.sub(BITMAP + r"[\w+/]+", "", "".join(str(each) for _, _, each in self.elements))
        assert not re.search(r"https?:|url\(|@import|\b(nan|inf)\b", attributes)

    def handle_starttag(self, tag, attributes):
        self.elements.append((self.card, tag, dict(attributes)))
        if tag == "tr":
            self.rows.append((self.card, []))
        if tag in ("td", "th"):
            self.rows[-1][1].append("")
        if tag != "meta":
            self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag
        if tag in ("td", "th"):
            self.rows[-1][1][-1] = self.rows[-1][1][-1].strip()

    def handle_data(self, data):
        if self.open[-1:] == ["h2"]:
            self.card = data
        if self.open[-1:] == ["text"]:
            self.labels.setdefault(self.card, []).append((self.elements[-1][2], data))
        if {"td", "th"} & set(self.open):
            self.rows[-1][1][-1] += data
        self.texts.append(data)

    def find(self, card, tag):
        return [attributes for *place, attributes in self.elements if place == [card, tag]]

    def points(self, card, tag="polyline"):
        return np.array([pair.split(",") for pair in self.find(card, tag)[0]["points"].split()], dtype=float)

    def images(self, card):
        """Each one's pixels, as [row, column, colour]."""
        found = []
        for image in self.find(card, "image"):
            file = base64.b64decode(image["href"].removeprefix(BITMAP), validate=True)
            magic, size, start, header, width, height, planes, bits = struct.unpack_from("<2sI4xIIiiHH", file)
            assert (magic, size, header, planes, bits) == (b"BM", len(file), 40, 1, 8)
            palette = np.frombuffer(file[54:start], np.uint8).reshape(-1, 4)[:, 2::-1]
            rows = np.frombuffer(file, np.uint8, height * (width + -width % 4), start).reshape(height, -1)
            found.append(palette[rows[::-1, :width]])
        return found

    def says(self, text):
        return any(text in each for each in self.texts)

    def row(self, card, first):
        """The cells of that card's first row that begins with this."""
        return next(cells for place, cells in self.rows if place == card and cells[0] == first)

    def curves(self, card):
        """The points of each curve, read off the axes as a person would. Both must be linear."""
        ticks = {"x": [], "y": []}
        for attributes, text in self.labels[card]:
            if re.fullmatch(r"-?[\d.]+k?", text):
                axis = "y" if attributes.get("class") == "end" else "x"
                ticks[axis].append((float(attributes[axis]), float(text.replace("k", "e3"))))
        slope, offset = np.array([np.polyfit(*np.transpose(ticks[axis]), 1) for axis in "xy"]).T
        lines = [line["points"].split() for line in self.find(card, "polyline")]
        return [np.array([pair.split(",") for pair in line], dtype=float) * slope + offset for line in lines]
