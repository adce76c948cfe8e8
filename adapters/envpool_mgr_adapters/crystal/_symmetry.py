"""The symmetry operations that a CIF names, and where they put an atom."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np
from ase.io.cif import old_spacegroup_names
from ase.spacegroup.spacegroup import Spacegroup, SpacegroupError, parse_sitesym

from envpool_mgr_adapters._serving.app import Refused
from envpool_mgr_adapters.crystal._text import Tags

_MAX_OPERATIONS = 192
_TERM = r"(?:[xyz]|\d{1,3}/[1-9]\d{0,2}|\d{0,3}\.\d{1,16}|\d)"
_COMPONENT = rf"[-+]?{_TERM}(?:[-+]{_TERM}){{0,3}}"
_OPERATION = re.compile(",".join([_COMPONENT] * 3))
_RHOMBOHEDRAL = {146, 148, 155, 160, 161, 166, 167}


def operations_in(tags: Tags, cell: Any) -> tuple[Any, Any]:
    """The rotations and translations: those that are listed, or else the space group's."""
    listed = _first(tags, "_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz")
    if listed:
        rotations, translations = _parse(listed)
    else:
        pairs = _space_group(tags, cell).get_symop()
        rotations, translations = (np.array(part) for part in zip(*pairs, strict=True))
    metric = cell @ cell.T
    moved = rotations.transpose(0, 2, 1) @ metric @ rotations
    if np.abs(moved - metric).max() > 0.01 * metric.max():
        raise Refused(
            "The cell's lengths and angles do not have the symmetry that the CIF names. Correct "
            "them, or use space group P 1 and list every atom."
        )
    return rotations, translations


def images_of(site: Any, rotations: Any, translations: Any, cell: Any, tolerance: float) -> Any:
    images = (rotations @ site + translations) % 1.0
    gaps = images[:, None] - images
    is_same = np.linalg.norm((gaps - gaps.round()) @ cell, axis=-1) < tolerance
    return images[is_same.argmax(axis=1) == np.arange(len(images))]


def _first(tags: Tags, *names: str) -> list[str]:
    return next((tags[name] for name in names if tags.get(name, ["?"]) not in (["?"], ["."])), [])


def _parse(listed: list[str]) -> tuple[Any, Any]:
    if len(listed) > _MAX_OPERATIONS:
        raise Refused(f"The CIF lists more than {_MAX_OPERATIONS} symmetry operations.")
    texts = ["x,y,z", *("".join(text.lower().split()) for text in listed)]
    for text in texts:
        if not _OPERATION.fullmatch(text):
            raise Refused(f"{text[:60]!r} is no symmetry operation. One is like '-x, y+1/2, z'.")
    try:
        return parse_sitesym(texts)  # type: ignore[no-any-return]
    except ValueError:
        raise Refused("A symmetry operation has two numbers in one coordinate.") from None


def _space_group(tags: Tags, cell: Any) -> Any:
    numbers = _first(tags, "_space_group_it_number", "_symmetry_int_tables_number")
    names = _first(tags, "_space_group_name_h-m_alt", "_symmetry_space_group_name_h-m")
    name, _, choice = names[0].partition(":") if names else ("", "", "")
    named = _numbers_by_name().get(_squeezed(name))
    if numbers and not (re.fullmatch("[0-9]{1,3}", numbers[0]) and 1 <= int(numbers[0]) <= 230):
        raise Refused(f"The space group's number must be 1 to 230; got {numbers[0][:20]!r}.")
    if name and named is None:
        raise Refused(
            f"The space group {name[:40]!r} is unknown. Use a standard symbol, such as "
            "'F m -3 m', or list the symmetry operations."
        )
    number = int(numbers[0]) if numbers else named or 1
    if named not in (None, number):
        raise Refused(f"The space group {name!r} has the number {named}, not {number}.")
    is_hexagonal = abs(cell[0] @ cell[2]) < 1e-3
    is_second = not is_hexagonal if number in _RHOMBOHEDRAL else choice.strip() == "2"
    try:
        return Spacegroup(number, 2 if is_second else 1)
    except SpacegroupError:
        raise Refused(f"Space group {number} has no second setting.") from None


@functools.cache
def _numbers_by_name() -> dict[str, int]:
    numbers = {_squeezed(Spacegroup(n).symbol): n for n in range(1, 231)}
    older = {
        _squeezed(old): numbers.get(_squeezed(new)) for old, new in old_spacegroup_names.items()
    }
    # Cubic groups are often written without their bar, and monoclinic ones in full.
    unbarred = {name.replace("-3", "3"): n for name, n in numbers.items() if n >= 200}
    full = {f"{name[0]}1{name[1:]}1": n for name, n in numbers.items() if 3 <= n <= 15}
    return {name: n for name, n in (older | unbarred | full | numbers).items() if n}


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_()]", "", name).lower()


def warm_up() -> None:
    """Reads the table of space groups, which takes a moment."""
    _numbers_by_name()
