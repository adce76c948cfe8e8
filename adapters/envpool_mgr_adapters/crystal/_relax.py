"""Relaxes a crystal's atoms and cell."""

from __future__ import annotations

import functools
import io
import time
import warnings
from collections.abc import Callable
from typing import Any

import ase
import numpy as np
from ase.calculators import emt
from ase.data import chemical_symbols
from ase.filters import FrechetCellFilter
from ase.io.cif import write_cif
from ase.optimize import FIRE

from envpool_mgr._for_adapters import needs_extra
from envpool_mgr_adapters._serving.app import Refused
from envpool_mgr_adapters.crystal import _limits
from envpool_mgr_adapters.crystal._structure import read_crystal

_FORCE_GOAL = 0.05  # eV/Å


class Relaxer:
    def __init__(self, calculator: str, max_seconds: float) -> None:
        self._max_seconds = max_seconds
        self._calculator: Callable[[], Any]
        if calculator == "emt":
            self._elements, self._calculator = sorted(emt.parameters), emt.EMT
        else:
            with needs_extra("chgnet"):
                from chgnet.model import CHGNet, CHGNetCalculator

            loaded = CHGNetCalculator(CHGNet.load(verbose=False), on_isolated_atoms="ignore")
            self._elements, self._calculator = chemical_symbols[1:95], lambda: loaded
        warnings.filterwarnings("ignore", "logm result may be inaccurate")

    def check(self, request: dict[str, Any]) -> Callable[[], dict[str, Any]]:
        """Refuses a bad request at once, and returns the work for a good one."""
        cif, steps = request.get("cif"), request.get("steps", _limits.MAX_STEPS)
        if not isinstance(cif, str) or not request.keys() <= {"cif", "steps"}:
            raise Refused('The body must be {"cif": TEXT}, with "steps" if you like.')
        if type(steps) is not int or not 0 <= steps <= _limits.MAX_STEPS:
            raise Refused(f"steps must be a whole number from 0 to {_limits.MAX_STEPS}.")
        return functools.partial(self._relax, read_crystal(cif, self._elements), steps)

    def _relax(self, atoms: ase.Atoms, most_steps: int) -> dict[str, Any]:
        # Processor time, so that a crowded machine does not turn a good structure into a refusal.
        deadline = time.thread_time() + self._max_seconds
        atoms.calc = self._calculator()
        freed: Any = FrechetCellFilter(atoms)
        optimizer, steps = FIRE(freed, logfile=None), 0
        while (force := _largest(freed.get_forces())) >= _FORCE_GOAL and steps < most_steps:
            if time.thread_time() > deadline:
                raise Refused(
                    f"The relaxation passed its time limit of {self._max_seconds:g} s after "
                    f"{steps} steps. Use fewer atoms, or start nearer to equilibrium."
                )
            optimizer.step()
            steps += 1
            try:
                _limits.check(atoms, atoms.get_chemical_symbols())
            except Refused as refusal:
                raise Refused(f"The structure is unstable: at step {steps}: {refusal}") from None
        energy, cif = float(atoms.get_potential_energy()), io.BytesIO()
        write_cif(cif, [ase.Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=True)])
        return {
            "energy": energy,
            "energy_per_atom": energy / len(atoms),
            "max_force": _largest(atoms.get_forces()),
            "converged": force < _FORCE_GOAL,
            "steps": steps,
            "formula": atoms.get_chemical_formula("metal"),
            "cif": cif.getvalue().decode("latin-1"),
        }


def _largest(forces: Any) -> float:
    largest = float(np.linalg.norm(forces, axis=1).max())
    if not np.isfinite(largest):
        raise Refused("The forces on this structure are not finite. Move its atoms apart.")
    return largest
