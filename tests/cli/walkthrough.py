"""A newcomer's first hour: serve, train, kill a server, and ask what happened."""

import json
import os
import re
import signal

from tests.support import cli, cli_process, is_alive, until
from tests.support.pages import fetch

TRAIN = """
from envpool_mgr import GrpcEnv, Pool, ResilientEnv

with ResilientEnv(GrpcEnv, pool=Pool.connect("sim")) as env:
    while env.last_fault is None:
        env.reset()
        while not any(env.step(0)[2:4]):
            pass
    env.reset()
    print("survived", env.last_fault, flush=True)
"""


def walk_through(folder, python, **variables):
    own = {"program": [python, "-m", "envpool_mgr"], **variables}

    def run(*args, status=0):
        return cli(folder, *args, status=status, **own)

    def slots():
        return json.loads(run("status", "--json"))["pools"][0]["slots"]

    assert "envpool-mgr serve" in run("status", status=1)
    run("init")
    assert "File exists" in run("init", status=1)
    with cli_process(folder, "serve", **own) as server:
        page = re.search(r"http\S+", server.stdout.readline() + server.stdout.readline())[0]
        assert "running already" in run("serve", status=1)
        with cli_process(folder, "-c", TRAIN, **{**own, "program": [python]}) as training:
            until(lambda: re.search(r"of [1-9]\d* episodes", fetch(page)), timeout=90)
            [victim] = [slot for slot in slots() if slot["holders"]]
            os.kill(victim["pid"], signal.SIGKILL)
            assert "survived crash" in training.stdout.readline()
            assert training.wait(60) == 0
        until(lambda: "3 of 3 ready" in fetch(page))
        for shown in (run("status"), fetch(page), run("incidents")):
            assert "was killed by SIGKILL" in shown
        assert f"slot {victim['slot']}: 1" in run("incidents")
        assert "Serving CartPole-v1" in run("incidents", "--show", "-1")

        run("drain", "0")
        assert re.search(r"^0 +drained", run("status"), re.M)
        run("restart", "0")
        with cli_process(folder, "status", "--watch", "--json", **own) as watch:
            assert [json.loads(watch.stdout.readline())["pools"][0]["ready"] for _ in "12"] == [
                3,
                3,
            ]
        assert "10 completed" in run(
            "evaluate", "--pool", "sim", "--policy", "random", "--seeds", 10
        )
        pids = [slot["pid"] for slot in slots()]
        server.terminate()
        assert server.wait(60) == 0
    assert not any(map(is_alive, pids))
    assert "exited" in run("incidents")
