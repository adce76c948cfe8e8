"""Takes invented steps out of a collector's batches."""

from __future__ import annotations

from typing import Any

import torch

from envpool_mgr import FAULT_KEY, ConfigError

CUT_KEY = "envpool_cut"


def invented_in(batch: Any) -> Any:
    after = batch["next"]
    if FAULT_KEY not in after.keys():  # noqa: SIM118  (it is no dict)
        raise ConfigError(
            f"The batch has no ('next', {FAULT_KEY!r}). Collect from a ResilientTorchEnv, and "
            "name the in_keys of a transform that would consume every observation key."
        )
    return after[FAULT_KEY] & ~after["terminated"]  # a penalised step is real


class DropInventedSteps:
    """Keeps the real steps of cut episodes, which a collector otherwise leaves out.

    It is a collector's `postproc`, or a function for any batch whose last dimension is time.

    The batch that it gives has one dimension, and no invented step. The step before one ends as if
    truncated, and so does the last step of each env's row, so that no advantage runs on into
    another episode. `("next", "envpool_cut")` is true at those ends, which are not the env's own.

    Attributes:
        dropped: How many steps it has taken out, in this process.
    """

    def __init__(self) -> None:
        self.dropped = 0

    def __call__(self, batch: Any) -> Any:
        batch = batch.copy()
        after = batch["next"]
        invented = invented_in(batch)
        cut = torch.zeros_like(invented)
        cut[..., :-1, :] = invented[..., 1:, :]
        cut[..., -1, :] = batch.ndim > 1
        cut &= ~after["done"]
        after.update({CUT_KEY: cut, **{flag: after[flag] | cut for flag in ("done", "truncated")}})
        self.dropped += int(invented.sum())
        real = batch.reshape(-1)[~invented.reshape(-1)]
        real.names = ["time"]
        return real
