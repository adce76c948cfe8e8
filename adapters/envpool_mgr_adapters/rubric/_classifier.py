"""A Hugging Face text classifier as a scoring function."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from envpool_mgr import ConfigError
from envpool_mgr._for_adapters import needs_extra
from envpool_mgr_adapters._serving.app import Refused


def load_classifier(model: str, label: str | None) -> Callable[..., dict[str, Any]]:
    with needs_extra("classifier"):
        import transformers

    pipeline: Any = transformers.pipeline("text-classification", model=model)
    labels = [name for _, name in sorted(pipeline.model.config.id2label.items())]
    chosen = labels[-1] if label is None else label
    if chosen not in labels:
        raise ConfigError(f"label must be one of {', '.join(labels)}; got {label!r}.")
    # A model with one output is a reward model, whose raw output is the score.
    options = {"function_to_apply": "none"} if len(labels) == 1 else {}
    positions = getattr(pipeline.model.config, "max_position_embeddings", None) or math.inf
    limit = min(pipeline.tokenizer.model_max_length, positions)

    def classify(text: str) -> dict[str, Any]:
        if not isinstance(text, str):
            raise Refused("text must be a string.")
        text = text.encode(errors="replace").decode()
        if (tokens := len(pipeline.tokenizer(text, verbose=False)["input_ids"])) > limit:
            raise Refused(f"text has {tokens} tokens, and the model's limit is {limit}.")
        results = pipeline(text, top_k=None, **options)
        scores = {result["label"]: result["score"] for result in results}
        return {"score": scores[chosen], "labels": scores}

    return classify
