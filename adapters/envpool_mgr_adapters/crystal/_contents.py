"""Holds a crystal's atoms against the formula and the multiplicities that its CIF states."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from envpool_mgr_adapters._serving.app import Refused
from envpool_mgr_adapters.crystal._text import Tags, first_of

_ELEMENT = r"([A-Z][a-z]?)(\d{1,6}(?:\.\d{1,6})?)?\s*"


def multiplicities(tags: Tags) -> list[str]:
    return first_of(
        tags, "_atom_site_symmetry_multiplicity", "_atom_site_site_symmetry_multiplicity"
    )


def check_multiplicities(tags: Tags, names: Sequence[str], counts: Sequence[int]) -> None:
    for name, count, text in zip(names, counts, multiplicities(tags), strict=False):
        if text not in (".", "?") and not re.fullmatch(rf"{count}(\.0*)?", text):
            raise Refused(
                f"Site {name} has the multiplicity {text[:20]}, but the symmetry puts it in the "
                f"cell {count} times. Correct its coordinates, or the space group."
            )


def check_formula(tags: Tags, symbols: Sequence[str]) -> None:
    """Only the proportions count: some write the whole cell, and some one formula unit."""
    stated, found = _formula(tags), Counter(symbols)
    shares = (stated[each] / stated.total() - found[each] / len(symbols) for each in stated | found)
    if stated and max(map(abs, shares)) > 0.002:
        made = " ".join(f"{symbol}{count}" for symbol, count in found.items())
        raise Refused(
            f"The sites and the symmetry make {made}, but _chemical_formula_sum is "
            f"{tags['_chemical_formula_sum'][0][:60]!r}."
        )


def _formula(tags: Tags) -> Counter[str]:
    """In thousandths. It is empty if none is given in the standard's form."""
    [text] = first_of(tags, "_chemical_formula_sum")[:1] or [""]
    formula = Counter[str]()
    if re.fullmatch(f"(?:{_ELEMENT})+", text):
        for symbol, count in re.findall(_ELEMENT, text):
            formula["H" if symbol == "D" else symbol] += round(1000 * float(count or 1))
    return +formula
