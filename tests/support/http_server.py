"""A stand-in HTTP service and model server. Usage: http_server.py PORT FOLDER

POST /work answers twice its `x`, after `sleep` seconds or once the file `until` exists, with its
`status`. With `do` it fails instead: "drop", "cut", "exit", "abort" or a status. With `block` it
answers nothing else for so many seconds, and `size` pads its reply. Each run of an `id` is noted in
the file `runs`, and each update in `updates`. Files in FOLDER steer one process:

    hang-PID    /health passes, but all work hangs
    busy-PID    work gets the status and Retry-After that the file holds
    fail-PID    work does what the file holds, as with `do`
    reason-PID  the policy's answers end for the reason that the file holds
    refuse-PID  updates get the status that the file holds
    slow-PID    updates last until the file has gone, and nothing else is answered meanwhile
    no-boot     do not listen until the file has gone
"""

import asyncio
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

# On import aiohttp reads every trusted certificate, which is a third of this server's start.
os.environ["SSL_CERT_FILE"] = os.devnull

from aiohttp import web

port, folder = int(sys.argv[1]), Path(sys.argv[2])
PID = os.getpid()
# `aborts` counts the pauses that have ended the work under way.
state = {"weights": 0, "adapters": [], "paused": False, "aborts": 0}
totals = Counter()


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def note(name, text):
    with (folder / name).open("a") as file:
        file.write(f"{text}\n")


def order(name):
    path = folder / f"{name}-{PID}"
    return path.read_text() if path.exists() else None


async def begin(request, job):
    """Does what every kind of work does first. Returns a reply if that is the end of it."""
    if busy := order("busy") or job.get("busy"):
        note("busy", PID)
        status, _, delay = busy.partition(" ")
        return web.Response(status=int(status), headers={"Retry-After": delay} if delay else {})
    if "id" in job:
        note("runs", f"{job['id']} {PID}")
    aborts = state["aborts"]
    time.sleep(job.get("block", 0))
    try:
        await wait_until(lambda: order("hang") is None and not state["paused"])
        await wait_until(lambda: "until" not in job or (folder / job["until"]).exists())
        await asyncio.sleep(job.get("sleep", 0))
    except asyncio.CancelledError:
        note("cancelled", job.get("id"))
        raise
    failure = job.get("do") or order("fail")
    if failure == "abort" or state["aborts"] > aborts:
        request["is_aborted"] = True
        return None
    if failure == "exit":
        os._exit(9)
    if failure == "cut":
        await web.StreamResponse(headers={"Content-Length": "100"}).prepare(request)
    if failure in ("cut", "drop"):
        request.transport.close()
        return web.Response()
    return web.Response(status=int(failure)) if failure else None


async def work(request):
    job = await request.json()
    if (reply := await begin(request, job)) is not None:
        return reply
    answer = {"y": 2 * job.get("x", 0), "pid": PID, "padding": " " * job.get("size", 0), **state}
    return web.json_response(answer, status=job.get("status", 200))


async def sandbox(request):
    """Adds to the total of the job's session, which only this process knows."""
    job = await request.json()
    if (reply := await begin(request, job)) is not None:
        return reply
    totals[job["session"]] += job["add"]
    return web.json_response({"total": totals[job["session"]]})


async def made_up(request):
    """Counts the calls of a session whose id it makes up, in a cookie or as MCP does."""
    kind = request.query["in"]
    known = request.cookies.get("id") if kind == "cookie" else request.headers.get("Mcp-Session-Id")
    if known is not None and known not in totals:
        raise web.HTTPNotFound
    session = known or os.urandom(8).hex()
    totals[session] += 1
    events = f": ping {time.time()}\n\nid: {PID}\ndata: {totals[session]}\n\n"
    names = {"cookie": ("Set-Cookie", f"id={session}; Path=/"), "mcp": ("Mcp-Session-Id", session)}
    return web.Response(text=events, content_type="text/event-stream", headers=[names[kind]])


async def canned(request):
    """Answers with the job's `good` text, or with its `bad` one if it aborts."""
    job = await request.json()
    if (reply := await begin(request, job)) is not None:
        return reply
    text = job["bad" if "is_aborted" in request else "good"]
    kind = "text/event-stream" if text.startswith(("data:", "event:")) else "application/json"
    return web.Response(text=text, content_type=kind)


async def update(request):
    """The routes of vLLM and prime-rl that change a replica."""
    job, route = json.loads(await request.read() or "{}"), request.path.rpartition("/")[2]
    note("updates", f"{route} {PID}")
    while order("slow") is not None:
        time.sleep(0.005)
    name, adapters = job.get("lora_name"), state["adapters"]
    if refusal := order("refuse") or job.get("status"):
        return web.Response(status=int(refusal), text="no such folder")
    if route in ("pause", "resume"):
        state["paused"] = route == "pause"
        state["aborts"] += request.query.get("mode") == "abort"
    elif route.endswith("lora_adapter"):
        if (name in adapters) == (route == "load_lora_adapter"):
            return web.Response(status=400)
        state["adapters"] = sorted({*adapters} ^ {name})
    elif "weight_dir" in job:
        state["weights"] = job["weight_dir"]
    return web.json_response({"success": True})


async def chat(request):
    """Repeats the words of the last message. In a stream, each word after `|` waits for a file."""
    job = await request.json()
    text = job["messages"][-1]["content"]
    if (reply := await begin(request, job)) is not None:
        return reply
    common = {"id": str(PID), "created": 0, "model": job["model"], "weights": state["weights"]}
    if is_aborted := "is_aborted" in request:
        text = text[: len(text) // 2]
    if not job.get("stream"):
        message, why = {"role": "assistant", "content": text}, "abort" if is_aborted else "stop"
        choices = [{"index": 0, "message": message, "finish_reason": why}]
        return web.json_response({**common, "object": "chat.completion", "choices": choices})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    try:
        for word in text.split():
            if word.startswith("|"):
                await wait_until((folder / word[1:]).exists)
            choices = [{"index": 0, "delta": {"content": word}}]
            chunk = {**common, "object": "chat.completion.chunk", "choices": choices}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
    except asyncio.CancelledError:
        note("cancelled", job.get("id"))
        raise
    if is_aborted:
        await asyncio.sleep(0.05)
        await response.write(b'data: {"error": {"message": "the engine has died"}}\n\n')
    await response.write(b"data: [DONE]\n\n")
    return response


async def policy(request):
    """Calls its first tool with the prompt as the arguments, and then repeats what it was told."""
    job = await request.json()
    if (reply := await begin(request, job)) is not None:
        return reply
    last = job["messages"][-1]
    text = last["content"] if isinstance(last["content"], str) else last["content"][0]["text"]
    note("heard", text.replace("\n", " "))
    message = {"role": "assistant", "content": text}
    if job.get("tools") and last["role"] == "user":
        function = {"name": job["tools"][0]["function"]["name"], "arguments": text}
        note("offered", json.dumps(job["tools"]))
        message |= {"content": None, "tool_calls": [{"id": "1", "type": "function"}]}
        message["tool_calls"][0]["function"] = function
    why = "tool_calls" if "tool_calls" in message else order("reason") or "stop"
    if "is_aborted" in request:
        (folder / f"fail-{PID}").unlink()
        message, why = {"role": "assistant", "content": text[:1]}, "abort"
    return web.json_response(
        {"id": "1", "created": 0, "model": job["model"], "object": "chat.completion"}
        | {"choices": [{"index": 0, "message": message, "finish_reason": why}]}
        | {"usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}}
    )


async def tokens(request):
    """vLLM's route for trainers."""
    await begin(request, {})
    if is_aborted := "is_aborted" in request:
        (folder / f"fail-{PID}").unlink()
    logprobs = {"content": [{"token": "token_id:40", "logprob": -1.0}]}
    why = "abort" if is_aborted else "stop"
    choices = [{"token_ids": [40], "logprobs": logprobs, "finish_reason": why}]
    return web.json_response({"request_id": "1", "choices": choices})


async def echo(request):
    seen = {"target": request.raw_path, "headers": dict(request.headers), "pid": PID}
    seen |= {"method": request.method, "size": len(await request.read())}
    if "redirect" in request.query:
        raise web.HTTPFound(request.query["redirect"])
    return web.json_response(seen, headers={"X-Mine": "kept", "Set-Cookie": "who=first"})


async def current(request):
    is_current = state["weights"] or order("weights") is not None
    return web.Response(status=200 if is_current else 503)


async def main():
    await wait_until(lambda: not (folder / "no-boot").exists())
    app = web.Application(client_max_size=2**28)
    app.router.add_route("*", "/work", work)
    app.router.add_post("/v1/chat/completions", chat)
    app.router.add_post("/policy/v1/chat/completions", policy)
    for path in ("/generate", "/v1/completions", "/v1/responses", "/tool"):
        app.router.add_post(path, canned)
    for route in ("pause", "resume", "update_weights", "reload", "load_lora_adapter"):
        app.router.add_post(f"/{route}", update)
    app.router.add_post("/v1/unload_lora_adapter", update)
    app.router.add_post("/sandbox", sandbox)
    app.router.add_post("/made-up", made_up)
    app.router.add_post("/policy/inference/v1/generate", tokens)
    app.router.add_get("/current", current)
    app.router.add_route("*", r"/{path:[\s\S]*}", echo)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
