"""The structures that are safe to hand to a calculator. Lengths are in Å."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import ase
import numpy as np
from ase.geometry import minkowski_reduce

from envpool_mgr_adapters._serving.app import Refused

MAX_ATOMS = 128
CELL_LENGTHS = (2.0, 50.0)
VOLUMES_PER_ATOM = (4.0, 500.0)
MIN_DISTANCE = 0.6
MAX_STEPS = 500

_NEIGHBOURS = np.array(list(itertools.product((-1, 0, 1), repeat=3)))


def check(atoms: ase.Atoms, names: Sequence[str]) -> None:
    """A neighbour list of too dense or too thin a cell takes gigabytes, so this comes first."""
    volume, (least, most) = atoms.cell.volume / len(atoms), VOLUMES_PER_ATOM
    if not least <= volume <= most:
        advice = "Enlarge the cell, or remove atoms" if volume < least else "Shrink the cell"
        raise Refused(
            f"The volume per atom is {volume:.3g} Å^3, and must be from {least:g} to {most:g}. "
            f"{advice}."
        )
    cell = np.array(minkowski_reduce(atoms.cell)[0])
    lengths = np.linalg.norm(cell, axis=1)
    if lengths.min() < CELL_LENGTHS[0] or lengths.max() > CELL_LENGTHS[1]:
        raise Refused(
            f"The lattice repeats after {lengths.min():.3g} to {lengths.max():.3g} Å, and must "
            f"after {CELL_LENGTHS[0]:g} to {CELL_LENGTHS[1]:g}. Check the cell's angles."
        )
    scaled = atoms.positions @ np.linalg.inv(cell)
    gaps = scaled[:, None] - scaled
    distances = np.linalg.norm(((gaps - gaps.round())[:, :, None] + _NEIGHBOURS) @ cell, axis=-1)
    nearest = distances.min(axis=-1) + np.diag(np.full(len(atoms), np.inf))
    one, other = np.unravel_index(nearest.argmin(), nearest.shape)
    if not nearest[one, other] >= MIN_DISTANCE:
        pair = f"Atoms {names[one]} and {names[other]}"
        if nearest[one, other] < 0.005:
            raise Refused(
                f"{pair} are on the same site. List each site once: symmetry makes the others."
            )
        raise Refused(
            f"{pair} overlap: they are {nearest[one, other]:.2f} Å apart, and the least distance "
            f"is {MIN_DISTANCE:g} Å."
        )
