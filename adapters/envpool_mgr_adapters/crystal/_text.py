"""Finds the CIF in what a model or a person has written, and reads its tags."""

from __future__ import annotations

import re
import unicodedata
from collections import deque

from envpool_mgr_adapters._serving.app import Refused

# Each tag's values. One that is outside a loop has one.
Tags = dict[str, list[str]]

_START = re.compile(r"data_\S*\s*$|loop_\b|_[a-z]+[_.]", re.I)
_FENCE = re.compile(r"```|~~~|</?\w+>")
_WORD = re.compile(r"""'(.*?)'(?!\S)|"(.*?)"(?!\S)|(#.*)|(\S+)""")
_MAX_LINE = 2048  # the limit of the CIF standard
_TYPOGRAPHY = {0x2212: "-", 0x2013: "-", 0x2044: "/", 0xFEFF: "", 0x200B: ""}
_TYPOGRAPHY |= dict.fromkeys((0x2018, 0x2019), "'") | dict.fromkeys((0x201C, 0x201D), '"')


def read_tags(text: str) -> Tags:
    """The last structure in `text`: a model's drafts come before its answer.

    ASE's reader stops at prose, and silently drops a row with a value too many.
    """
    if not text.strip():
        raise Refused("The CIF is empty.")
    text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    blocks: list[list[str]] = []
    is_inside = False
    for line in map(str.strip, _FENCE.sub(r"\n```\n", text).splitlines()):
        if line.startswith("```"):
            is_inside = False
        elif _START.match(line) and (not is_inside or line.lower().startswith("data_")):
            blocks.append([line])
            is_inside = True
        elif is_inside:
            blocks[-1].append(line)
    if not blocks:
        raise Refused("The text holds no CIF. One starts with a data_ line and _cell_length_a.")
    whole = [block for block in blocks if any("_atom_site" in line.lower() for line in block)]
    return _read_block(deque((whole or blocks)[-1]))


def first_of(tags: Tags, *names: str) -> list[str]:
    """The values of the first of these tags that is given and known."""
    return next((tags[name] for name in names if tags.get(name, ["?"]) not in (["?"], ["."])), [])


def _read_block(lines: deque[str]) -> Tags:
    tags: Tags = {}
    while lines:
        words = _next_words(lines)
        if words and words[0].lower() == "loop_":
            _read_loop(words[1:], lines, tags)
        elif words and words[0].startswith("_"):
            while len(words) == 1 and lines and not _START.match(lines[0]):
                words += _next_words(lines)
            _add(tags, words[0], [" ".join(words[1:])])
    return tags


def _read_loop(names: list[str], lines: deque[str], tags: Tags) -> None:
    while lines and (lines[0][:1] in ("", "#") or re.fullmatch(r"_\S+(\s+#.*)?", lines[0])):
        names += _next_words(lines)
    rows: list[list[str]] = []
    follows_gap = False
    while lines and not _START.match(lines[0]):
        line, words = lines[0], _next_words(lines)
        if not words:
            follows_gap |= not line
            continue
        if len(names) == 1 or (len(names) == 2 and "xyz" in names[1] and len(words) > 2):
            words = [
                *words[: len(names) - 1],
                " ".join(words[len(names) - 1 :]),
            ]  # x, y, z unquoted
        if rows and len(rows[-1]) < len(names):
            rows[-1] += words
        elif rows and _is_prose(words, names, follows_gap):
            break
        else:
            rows.append(words)
        follows_gap = False
    if any(name.lower().startswith(("_atom_site", "_sym", "_space")) for name in names):
        for row in rows:
            if len(row) != len(names):
                raise Refused(
                    f"The loop that starts with {names[0][:60]} has {len(names)} columns, but the "
                    f"row {' '.join(row)[:100]!r} does not have that many values."
                )
        for column, name in enumerate(names):
            _add(tags, name, [row[column] for row in rows])


def _is_prose(words: list[str], names: list[str], follows_gap: bool) -> bool:
    """Whether a line after a loop's rows is the writer's own remark."""
    if len(names) <= 2:
        return follows_gap and words[-1].count(",") != 2
    numbers = sum(bool(re.fullmatch(r"[-+.]*\d[-+.\deE/()]*", word)) for word in words)
    begins_like_site = re.fullmatch(r"[A-Z][a-zA-Z]?[\d_+-]*", words[0]) and numbers
    return numbers * 3 < len(words) and not (begins_like_site and len(words) <= len(names))


def _next_words(lines: deque[str]) -> list[str]:
    line = lines.popleft()
    if line.startswith(";"):
        while lines and not lines.popleft().startswith(";"):
            pass
        return [line[1:] or "?"]
    words = _WORD.findall(line[:_MAX_LINE])
    return [single or double or bare for single, double, comment, bare in words if not comment]


def _add(tags: Tags, name: str, values: list[str]) -> None:
    name = name.lower().replace(".", "_")
    is_vital = name.startswith(("_cell_length", "_cell_angle", "_atom_site"))
    if tags.setdefault(name, values) != values and is_vital:
        raise Refused(f"{name[:60]} is given twice, with different values.")
