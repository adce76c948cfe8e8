"""A scripted stand-in for a model server: it is no language model. Usage: scripted_policy.py PORT

It guesses a lattice constant, sometimes puts two atoms on one site, and moves towards the structure
in its feedback. The same conversation always gets the same answer.
"""

import asyncio
import random
import re
import sys

from aiohttp import web
from crystal_services import FCC, cif_of


def answer(messages):
    prompt, turn = messages[0]["content"], len(messages) // 2
    rng = random.Random(f"{prompt} {turn}")
    seen = [float(a) for m in messages for a in re.findall(r"length_a +(\S+)", m["content"] or "")]
    length = (seen[-2] + 2 * seen[-1]) / 3 if len(seen) > 1 else rng.uniform(3.5, 4.2)
    sites = FCC + FCC[:1] * (rng.random() < 0.15)
    return f"Here it is.\n```cif\n{cif_of(re.search(r'cubic (..)', prompt)[1], length, sites)}\n```"


async def complete(request):
    job = await request.json()
    await asyncio.sleep(0.2)  # as if it thought, so that a kill finds requests in flight
    message = {"role": "assistant", "content": answer(job["messages"])}
    return web.json_response(
        {"id": "scripted", "object": "chat.completion", "created": 0, "model": job["model"]}
        | {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
    )


async def health(request):
    return web.Response()


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", complete), web.get("/health", health)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None)
