"""The symmetry operations that a CIF names, and where they put an atom."""

from __future__ import annotations

import re
from typing import Any

import gemmi
import numpy as np
from ase.geometry import cell_to_cellpar
from ase.spacegroup.spacegroup import parse_sitesym

from envpool_mgr_adapters._serving.app import Refused
from envpool_mgr_adapters.crystal._text import Tags, first_of

_MAX_OPERATIONS = 192
# Two images that are nearer than this, in Å, are one atom with rounded coordinates.
_SAME_SITE = 0.05
_TERM = r"(?:[xyz]|\d{1,3}/[1-9]\d{0,2}|\d{0,3}\.\d{1,16}|\d)"
_COMPONENT = rf"[-+]?{_TERM}(?:[-+]{_TERM}){{0,3}}"
_OPERATION = re.compile(",".join([_COMPONENT] * 3))

# Rotations and translations.
Operations = tuple[Any, Any]


def listed_operations(tags: Tags, cell: Any) -> Operations | None:
    listed = first_of(tags, "_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz")
    return _fitting(cell, *_parse(listed)) if listed else None


def group_operations(tags: Tags, cell: Any) -> Operations:
    matrices = np.array([op.float_seitz() for op in _space_group(tags, cell).operations()])
    return _fitting(cell, matrices[:, :3, :3], matrices[:, :3, 3])


def _fitting(cell: Any, rotations: Any, translations: Any) -> Operations:
    metric = cell @ cell.T
    moved = rotations.transpose(0, 2, 1) @ metric @ rotations
    if np.abs(moved - metric).max() > 0.01 * metric.max():
        raise Refused(
            "The cell's lengths and angles do not have the symmetry that the CIF names. Correct "
            "them, or use space group P 1 and list every atom."
        )
    return rotations, translations


def is_identity(operations: Operations) -> bool:
    return bool((operations[0] == np.eye(3)).all()) and not (operations[1] % 1).any()


def images_of(site: Any, operations: Operations, cell: Any) -> Any:
    images = (operations[0] @ site + operations[1]) % 1.0
    return images[are_same(images[:, None], images, cell).argmax(axis=1) == np.arange(len(images))]


def are_same(one: Any, other: Any, cell: Any) -> Any:
    gaps = one - other
    return np.linalg.norm((gaps - gaps.round()) @ cell, axis=-1) < _SAME_SITE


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
    numbers = first_of(tags, "_space_group_it_number", "_symmetry_int_tables_number")
    names = first_of(tags, "_space_group_name_h-m_alt", "_symmetry_space_group_name_h-m")
    if numbers and not (re.fullmatch("[0-9]{1,3}", numbers[0]) and 1 <= int(numbers[0]) <= 230):
        raise Refused(f"The space group's number must be 1 to 230; got {numbers[0][:20]!r}.")
    number = int(numbers[0]) if numbers else None
    name = names[0] if names and names[0] else gemmi.find_spacegroup_by_number(number or 1).hm
    # The angles tell the two settings of a rhombohedral group apart.
    alpha, _, gamma = cell_to_cellpar(cell)[3:]
    plain = re.sub(r"[_()]", "", name) if name.isascii() else ""
    if not plain or (group := gemmi.find_spacegroup_by_name(plain, alpha, gamma)) is None:
        raise Refused(
            f"The space group {name[:40]!r} is unknown. Use a standard symbol, such as "
            "'F m -3 m', or list the symmetry operations."
        )
    if number not in (None, group.number):
        raise Refused(f"The space group {name!r} has the number {group.number}, not {number}.")
    return group
