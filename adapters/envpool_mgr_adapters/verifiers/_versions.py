"""Which half of the adapter fits the installed verifiers."""

import re
from typing import Literal

from envpool_mgr._for_adapters import needs_extra


def require(half: Literal["v1", "classic"]) -> None:
    with needs_extra("verifiers"):
        import verifiers

    version = verifiers.__version__
    fits = "v1" if [int(n) for n in re.findall(r"\d+", version)[:2]] >= [0, 4] else "classic"
    if half != fits:
        other = "verifiers>=0.4" if half == "v1" else "verifiers==0.3.1"
        raise ImportError(
            f"verifiers {version} is installed, so import envpool_mgr_adapters.verifiers.{fits}. "
            f"For the {half} API, pip install '{other}'."
        )
