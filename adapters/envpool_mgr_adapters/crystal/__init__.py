"""A tool server that relaxes crystal structures, for a pool."""

from typing import Any, Literal

from envpool_mgr import ConfigError
from envpool_mgr_adapters._serving.backend import ModuleServer

__all__ = ["CrystalServer"]


class CrystalServer(ModuleServer):
    """Answers `POST /relax` with the relaxed form of `{"cif": TEXT}`.

    Args:
        calculator: `"emt"` is quick and knows a few metals. `"chgnet"` knows most elements.
        max_seconds: The processor time that one relaxation may take. Default 20.
        options: Those of `Command`.
    """

    def __init__(
        self,
        calculator: Literal["emt", "chgnet"] = "emt",
        *,
        max_seconds: float | None = None,
        **options: Any,
    ) -> None:
        if calculator not in ("emt", "chgnet"):
            raise ConfigError(f"calculator must be 'emt' or 'chgnet'; got {calculator!r}.")
        flags = {"calculator": calculator, "max_seconds": max_seconds}
        super().__init__("envpool_mgr_adapters.crystal", flags, **options)
