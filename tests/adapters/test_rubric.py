"""The rubric server, as a real process."""

import signal
import threading

import pytest

pytest.importorskip("fastapi")

from envpool_mgr import BlockingServicePool, ConfigError, PoolUnavailable
from envpool_mgr_adapters.rubric import RubricServer
from tests.support import until

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def length(text):
    return {"nan": float("nan"), "dict": {"score": 1, "why": "so"}}.get(text, len(text))


@pytest.mark.parametrize("function", [lambda text: length(text), f"{__name__}:length"])
def test_any_function_becomes_a_service(make_pool, function):
    pool = make_pool(RubricServer(function))
    with BlockingServicePool(pool) as services:
        assert services.post("/score", json={"text": "abc"}).json() == {"score": 3}
        assert services.post("/score", json={"text": "dict"}).json() == {"score": 1, "why": "so"}
        for body, status, cause in (
            ({"txt": "a"}, 422, "'text'"),
            ([], 422, "JSON object"),
            ({"text": 5}, 500, "TypeError"),
            ({"text": "nan"}, 500, "the score is nan"),
        ):
            reply = services.post("/score", json=body)
            assert (reply.status, cause in reply.json()["error"]) == (status, True)
    assert pool.status().restarts == 0


def with_time_limit(seconds):
    """As `math_verify` has it: any failure scores 0."""

    def give_up(*_):
        raise TimeoutError

    try:
        before = signal.signal(signal.SIGALRM, give_up)
        try:
            signal.alarm(1)
            threading.Event().wait(seconds)
            return 1
        finally:
            signal.alarm(0)
            signal.signal(signal.SIGALRM, before)
    except BaseException:
        return 0


@pytest.mark.parametrize("workers", [1, 3])
def test_a_scorer_that_uses_signals_scores_as_it_does_bare(make_pool, workers):
    pool = make_pool(RubricServer(f"{__name__}:with_time_limit", workers=workers))
    with BlockingServicePool(pool) as services:
        replies = [services.post("/score", json={"seconds": each}) for each in (0, 100, 0)]
    assert [reply.json()["score"] for reply in replies] == [1, 0, 1]


def test_it_is_healthy_only_once_its_model_is_loaded(make_pool, tmp_path):
    def load():
        until((tmp_path / "loaded").exists, timeout=100)
        return lambda: 1

    pool = make_pool(RubricServer(load=load), ready=False)
    until(lambda: "status 503" in pool.status().summary)
    (tmp_path / "loaded").touch()
    with BlockingServicePool(pool) as services:
        assert services.post("/score", json={}).json() == {"score": 1}


def test_what_cannot_load_says_why(make_pool):
    with pytest.raises(PoolUnavailable, match="Cannot import 'nowhere'"):
        make_pool(RubricServer("nowhere:score"))
    with pytest.raises(ConfigError, match="one of function, load and model"):
        RubricServer()


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_real_classifier(make_pool):
    hub = pytest.importorskip("huggingface_hub")
    try:
        folder = hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    pool = make_pool(RubricServer(model=folder), ready=False)
    with BlockingServicePool(pool, acquire_timeout=300) as services:
        good, bad, long = (
            services.post("/score", json={"text": text}).json()
            for text in ("A wonderful answer.", "A dreadful answer.", "fine " * 5000)
        )
    assert good["score"] > 0.99 > 0.01 > bad["score"]
    assert sum(good["labels"].values()) == pytest.approx(1)
    assert long == {"error": "text has 5002 tokens, and the model's limit is 512."}
