"""Real model servers are killed and frozen behind the gateway, under the `openai` client.

Usage: python -m benchmarks.llama_cpp PATH-OF-LLAMA-SERVER MODEL.gguf

The pool launches two replicas, with default options. The client does not retry, and half of its
requests are streams, which the gateway reads whole.
Exits with 1 if a request fails, or differs from an undisturbed one.
"""

import itertools
import secrets
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from envpool_mgr import Command, Gateway, HttpProbe, Pool
from envpool_mgr.testing import FaultInjector
from tests.support import until
from tests.support.services import client_of

CALLERS = 4
TOKEN = secrets.token_hex()


def complete(client, stream):
    messages = [{"role": "user", "content": "Count from one to twenty in words."}]
    reply = client.chat.completions.create(
        model="m", messages=messages, max_tokens=24, temperature=0, stream=stream
    )
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)
    return reply.choices[0].message.content


def under_faults(pool):
    texts, seconds, is_over = Counter(), [], False

    def call():
        for stream in itertools.takewhile(lambda _: not is_over, itertools.cycle([False, True])):
            began = time.monotonic()
            try:
                texts[complete(client, stream)] += 1
            except Exception as error:
                texts[repr(error)] += 1
            seconds.append(time.monotonic() - began)

    def await_calm():
        pool.wait_ready(300)
        enough = len(seconds) + 3 * CALLERS
        until(lambda: len(seconds) > enough and pool.status().leases == CALLERS, timeout=300)

    with (
        Gateway(pool, whole_streams=True, token=TOKEN) as gateway,
        client_of(gateway.url, api_key=TOKEN, timeout=600) as client,
        ThreadPoolExecutor(CALLERS) as threads,
    ):
        expected = complete(client, False)
        for _ in range(CALLERS):
            threads.submit(call)
        try:
            for kind, slot in (("kill", 0), ("freeze", 1), ("kill", 1), ("freeze", 0)):
                await_calm()
                restarts = pool.status().restarts
                FaultInjector(pool).inject(kind, slot)
                until(lambda before=restarts: pool.status().restarts > before, timeout=300)
            await_calm()
        finally:
            is_over = True
    faults = +Counter(pool.status().counts.faults)
    print(f"{dict(texts)}\n  faults met: {dict(faults)}; slowest request: {max(seconds):.0f} s")
    return set(texts) == {expected}


def main():
    server, model = sys.argv[1:]
    argv = [server, "-m", model, "--host", "{host}", "--port", "{port}", "-t", "1", "-c", "1024"]
    with Pool(Command(argv, probe=HttpProbe()), size=2, capacity=CALLERS) as pool:
        pool.wait_ready(300)
        passed = under_faults(pool)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
