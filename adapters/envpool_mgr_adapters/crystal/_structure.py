"""Builds the crystal that a CIF's tags describe, or says why there is none."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from typing import Any

import ase
import numpy as np
from ase.data import atomic_numbers
from ase.geometry import cellpar_to_cell

from envpool_mgr_adapters._serving.app import Refused
from envpool_mgr_adapters.crystal import _limits
from envpool_mgr_adapters.crystal._contents import (
    check_formula,
    check_multiplicities,
    multiplicities,
)
from envpool_mgr_adapters.crystal._symmetry import (
    Operations,
    are_same,
    group_operations,
    images_of,
    is_identity,
    listed_operations,
)
from envpool_mgr_adapters.crystal._text import Tags, read_tags

_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?:\(\d+\)|/([1-9]\d{0,5}))?")


def read_crystal(text: str, elements: Collection[str]) -> ase.Atoms:
    """Raises `Refused`, in words that say what to change."""
    tags = read_tags(text)
    cell = _cell(tags)
    names, symbols = _sites(tags, elements)
    sites = _coordinates(tags, cell, len(names))

    def build(operations: Operations, *, may_repeat: bool = False) -> ase.Atoms:
        owners: list[int] = []
        positions: list[Any] = []
        counts = []
        for index, site in enumerate(sites):
            counts.append(len(images := images_of(site, operations, cell)))
            alike = [
                at for at, i in zip(positions, owners, strict=True) if symbols[i] == symbols[index]
            ]
            if may_repeat and alike and are_same(site, np.array(alike), cell).any():
                continue
            owners += [index] * len(images)
            positions += list(images)
            if len(positions) > _limits.MAX_ATOMS:
                raise Refused(
                    f"With its symmetry the cell has more than {_limits.MAX_ATOMS} atoms, the "
                    f"limit. Site {names[index]} alone makes {len(images)}: use a special "
                    "position, or a smaller cell."
                )
        kinds = [symbols[i] for i in owners]
        if listed is None or is_identity(listed):  # in full files, SHELX has other numbers there
            check_multiplicities(tags, names, counts)
        atoms = ase.Atoms(kinds, scaled_positions=positions, cell=cell, pbc=True)
        check_formula(tags, kinds)
        _limits.check(atoms, [names[i] for i in owners])
        return atoms

    if (listed := listed_operations(tags, cell)) is None:
        return build(group_operations(tags, cell))
    # The identity alone is a placeholder, unless multiplicities of 1 say that all atoms are listed.
    if not is_identity(listed) or set(multiplicities(tags)) in ({"1"}, {"1.0"}):
        return build(listed)
    group = group_operations(tags, cell)
    return build(group, may_repeat=not is_identity(group))


def _number(tag: str, text: str) -> float:
    match = _NUMBER.fullmatch(text[:100])
    value = float(match[1]) / int(match[2] or 1) if match else math.nan
    if not abs(value) < 1e12:
        raise Refused(f"{tag} must be a finite number, such as 0.5; got {text[:40]!r}.")
    return value


def _cell(tags: Tags) -> Any:
    lengths = [f"_cell_length_{axis}" for axis in "abc"]
    angles = [f"_cell_angle_{angle}" for angle in ("alpha", "beta", "gamma")]
    if missing := [tag for tag in (*lengths, *angles) if not tags.get(tag)]:
        raise Refused(f"The cell is incomplete: {', '.join(missing)} must be given.")
    values = {tag: _number(tag, tags[tag][0]) for tag in (*lengths, *angles)}
    least, most = _limits.CELL_LENGTHS
    for tag in lengths:
        if not least <= values[tag] <= most:
            raise Refused(f"{tag} must be from {least:g} to {most:g} Å; got {values[tag]:g}.")
    degrees = [values[tag] for tag in angles]
    cosines = np.cos(np.radians(degrees))
    squared_volume = 1 - (cosines**2).sum() + 2 * cosines.prod()
    if not all(0 < angle < 180 for angle in degrees) or squared_volume < 1e-4:
        raise Refused(
            f"No cell has the angles {', '.join(f'{angle:g}' for angle in degrees)}. Each must be "
            "above 0 and less than the other two together, and all three less than 360."
        )
    return cellpar_to_cell(list(values.values()))


def _sites(tags: Tags, elements: Collection[str]) -> tuple[list[str], list[str]]:
    kinds = tags.get("_atom_site_type_symbol") or tags.get("_atom_site_label")
    if not kinds:
        raise Refused(
            "The CIF has no atoms. Add a loop_ with _atom_site_type_symbol and "
            "_atom_site_fract_x, _y and _z."
        )
    symbols = [_symbol(kind, is_label=not tags.get("_atom_site_type_symbol")) for kind in kinds]
    if lacking := sorted(set(symbols) - set(elements)):
        known = ", ".join(elements) if len(elements) < 20 else "the elements up to Pu"
        raise Refused(f"The calculator does not support {', '.join(lacking)}. It supports {known}.")
    labels = tags.get("_atom_site_label", [])
    names = [name[:20] for name in (labels if len(labels) == len(kinds) else kinds)]
    for name, text in zip(names, tags.get("_atom_site_occupancy", []), strict=False):
        if text not in (".", "?") and abs(_number("_atom_site_occupancy", text) - 1) > 0.01:
            raise Refused(f"Site {name} has occupancy {text[:20]}. Every occupancy must be 1.")
    return names, symbols


def _symbol(kind: str, *, is_label: bool) -> str:
    """A label goes on after its element as it likes: FeT1, SrA, OW2, Ob. But Wat is no tungsten."""
    forms = ["[A-Za-z]+", *["[A-Z][A-Za-z](?![a-z])", "[A-Z](?![a-z]{2})"] * is_label]
    for match in filter(None, (re.match(form, kind) for form in forms)):
        symbol = "H" if match[0] == "D" else match[0].capitalize()
        if atomic_numbers.get(symbol):
            return symbol
    raise Refused(f"{kind[:20]!r} is not a chemical element. Write a symbol, such as Cu.")


def _coordinates(tags: Tags, cell: Any, sites: int) -> Any:
    is_cartesian = "_atom_site_cartn_x" in tags and "_atom_site_fract_x" not in tags
    columns = []
    for axis in "xyz":
        tag = f"_atom_site_{'cartn' if is_cartesian else 'fract'}_{axis}"
        if len(tags.get(tag, ())) != sites:
            raise Refused(f"Each atom needs {tag}, in the same loop_ as its symbol.")
        columns.append([_number(tag, text) for text in tags[tag]])
    coordinates = np.array(columns).T
    return coordinates @ np.linalg.inv(cell) if is_cartesian else coordinates
