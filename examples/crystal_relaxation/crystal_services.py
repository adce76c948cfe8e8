"""The two pools that the verifiers environment and the Gymnasium env both use."""

import io
import math

import ase.io
import numpy as np
from ase.neighborlist import neighbor_list

from envpool_mgr import Pool
from envpool_mgr_adapters.crystal import CrystalServer
from envpool_mgr_adapters.rubric import RubricServer


def score(is_right_structure, excess_energy, max_force):
    """From 0 to 1. `excess_energy` is that above the relaxed crystal, in eV an atom."""
    if not is_right_structure:
        return 0.1
    return 0.2 + 0.6 * math.exp(-10 * abs(excess_energy)) + 0.2 * math.exp(-max_force)


def is_fcc(cif, element):
    """Each atom has twelve nearest neighbours, in opposite pairs. Those of hcp are not."""
    atoms = ase.io.read(io.StringIO(cif), format="cif")
    nearest = (math.sqrt(2) * atoms.get_volume() / len(atoms)) ** (1 / 3)
    owners, vectors = neighbor_list("iD", atoms, 1.2 * nearest)
    for atom in range(len(atoms)):
        shell = vectors[owners == atom] / nearest
        if len(shell) != 12 or np.abs(np.linalg.norm(shell, axis=1) - 1).max() > 0.05:
            return False
        if np.linalg.norm(shell[:, None] + shell, axis=-1).min(axis=1).max() > 0.1:
            return False
    return set(atoms.symbols) == {element}


# `shared`: the first process to ask starts the pool, and every other worker gets a handle.
def crystal_pool(capacity=8):
    return Pool.shared(CrystalServer("emt"), name="crystal", size=2, capacity=capacity)


def rubric_pool():
    return Pool.shared(RubricServer(score), name="crystal-rubric", size=2, capacity=32)


def cif_of(element, length, sites):
    lines = [f"data_{element}", *(f"_cell_length_{axis} {length:.4f}" for axis in "abc")]
    lines += [f"_cell_angle_{angle} 90" for angle in ("alpha", "beta", "gamma")]
    lines += ["loop_", "_atom_site_type_symbol", *(f"_atom_site_fract_{axis}" for axis in "xyz")]
    return "\n".join(lines + [f"{element} {x:.5f} {y:.5f} {z:.5f}" for x, y, z in sites])


FCC = [(0, 0, 0), (0, 0.5, 0.5), (0.5, 0, 0.5), (0.5, 0.5, 0)]
