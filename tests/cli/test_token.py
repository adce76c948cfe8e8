"""A token that is set is asked for on loopback too, and our own clients send it."""

import json

import pytest

from envpool_mgr import Attached, BlockingServicePool, ConfigError, Gateway, HttpProbe, Pool
from tests.support import cli_process, services, slot_of
from tests.support.services import noted, raw

SESAME = {"Authorization": "Bearer sesame"}


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("ENVPOOL_MGR_TOKEN", "sesame")


def test_serve_keeps_other_users_from_the_weights_and_the_logs(tmp_path):
    command = [*services.SERVER, "{port}", str(tmp_path)]
    text = f'[pools.policy]\ncommand = {command}\nprobe = "/health"\ngateway = {{ port = 0 }}'
    (tmp_path / "pool.toml").write_text(text)
    with cli_process(tmp_path, "serve") as serve:
        _, page, _, _, gateway = (serve.stdout.readline().split()[-1] for _ in range(5))
        Pool.connect("policy").wait_ready(60)
        requests = [(page, "GET", "/"), (page, "GET", "/metrics")]
        requests += [(gateway, "POST", "/update_weights", '{"weight_dir": "mine"}')]
        assert [raw(*request)[0] for request in requests] == [401] * 3
        assert noted(tmp_path, "updates") == []
        assert [raw(*request, **SESAME)[0] for request in requests] == [200] * 3
        serve.terminate()
        assert serve.wait(30) == 0


def test_probes_calls_and_updates_send_it_to_a_listener_of_ours_alone(make_pool, tmp_path):
    inner = make_pool(services.backend(tmp_path), capacity=4)
    with BlockingServicePool(inner) as direct:
        assert "Authorization" not in direct.get("/echo").json()["headers"]
    with Gateway(inner) as gateway:
        assert raw(gateway.url, "GET", "/health")[0] == 401
        outer = make_pool(Attached([gateway.url], probe=HttpProbe()), name="outer")
        with BlockingServicePool(outer) as client:
            assert client.post("/update_weights", json={"weight_dir": "new"}).ok
            for number in range(2):
                assert client.post("/work", json={"id": number}).json()["weights"] == "new"
    assert (len(noted(tmp_path)), len(noted(tmp_path, "updates"))) == (2, 1)
    assert not any(outer.status().counts.faults.values())


def test_the_line_end_of_a_secrets_file_is_no_part_of_it(make_pool, tmp_path, monkeypatch):
    monkeypatch.setenv("ENVPOOL_MGR_TOKEN", "sesame\r\n")
    inner = make_pool(services.backend(tmp_path))
    with Gateway(inner) as gateway:
        assert raw(gateway.url, "GET", "/health")[0] == 401
        assert raw(gateway.url, "GET", "/health", **SESAME)[0] == 200
        make_pool(Attached([gateway.url], probe=HttpProbe()), name="outer").wait_ready(60)
    with pytest.raises(ConfigError, match="only white space"):
        Gateway(inner, token="\n")


def test_a_wrong_one_gets_its_refusal(make_pool, tmp_path):
    with Gateway(make_pool(services.backend(tmp_path)), token="another") as gateway:
        outer = make_pool(Attached([gateway.url], probe=lambda _: True), name="outer")
        with BlockingServicePool(outer) as client:
            assert client.post("/work", json={}).status == 401


@pytest.mark.parametrize("single_use", [False, True])
def test_a_rubric_server_asks_for_it(make_pool, single_use):
    pytest.importorskip("fastapi")
    from envpool_mgr_adapters.rubric import RubricServer

    pool = make_pool(RubricServer(lambda text: len(text), single_use=single_use))
    job = {"text": "abc"}
    assert raw(slot_of(pool).endpoint.url, "POST", "/score", json.dumps(job))[0] == 401
    with BlockingServicePool(pool) as client:
        assert client.post("/score", json=job).json() == {"score": 3}
