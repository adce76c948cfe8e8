"""Runs the stand-in HTTP service, and calls it."""

import asyncio
import contextlib
import functools
import http.client
import subprocess
import sys
from pathlib import Path

from envpool_mgr import Command, Endpoint, HttpProbe
from tests.support import ROOT, until

SERVER = [sys.executable, str(Path(__file__).with_name("http_server.py"))]


def backend(folder):
    return Command([*SERVER, "{port}", folder], probe=HttpProbe())


@contextlib.contextmanager
def running(folder, port=0):
    """A replica that no pool owns, as its process and its URL."""
    with subprocess.Popen([*SERVER, str(port), folder], stdout=subprocess.PIPE) as process:
        try:
            yield process, f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def noted(folder, name="runs"):
    """The lines that the replicas have noted, each as its words."""
    path = folder / name
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def on_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


async def eventually(condition, **options):
    return await asyncio.to_thread(until, condition, **options)


def pids(pool):
    return [slot.pid for slot in pool.status().slots]


def start(services, *jobs, **options):
    return [asyncio.ensure_future(services.post("/work", json=job, **options)) for job in jobs]


async def in_parallel(call, *, total, at_once):
    """The results of `call(number)` for each number."""
    numbers, results = iter(range(total)), {}

    async def caller():
        for number in numbers:
            results[number] = await call(number)

    await asyncio.gather(*(caller() for _ in range(at_once)))
    return [results[number] for number in range(total)]


def raw(url, method, target, body=None, **headers):
    """The status, headers and body of a request that no client library has tidied."""
    at = Endpoint.parse(url)
    with contextlib.closing(http.client.HTTPConnection(at.host, at.port, timeout=60)) as connection:
        connection.request(
            method, target, body, {k.replace("_", "-"): v for k, v in headers.items()}
        )
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()


def client_of(url, **options):
    import openai

    direct = openai.DefaultHttpxClient(trust_env=False)
    options = {"api_key": "sk-sesame", "max_retries": 0, "timeout": 60, **options}
    return openai.OpenAI(base_url=f"{url}/v1", http_client=direct, **options)


def chat(client, text, stream=False, **job):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(
        model="m", messages=messages, stream=stream, extra_body=job
    )


def said(client, text, stream, **job):
    reply = chat(client, text, stream, **job)
    if stream:
        return " ".join(chunk.choices[0].delta.content for chunk in reply)
    return reply.choices[0].message.content


@contextlib.contextmanager
def command(*args):
    """Runs `envpool-mgr gateway`. Gives a function that reads the next address that it prints."""
    argv = [sys.executable, "-m", "envpool_mgr", "gateway", *map(str, args), "--port", "0"]
    with subprocess.Popen(
        [*argv, "--probe-interval", "0.1"], stdout=subprocess.PIPE, text=True, cwd=ROOT
    ) as cli:
        try:
            yield lambda: cli.stdout.readline().split()[-1]
            cli.terminate()
            assert cli.wait(30) == 0
        finally:
            cli.kill()
