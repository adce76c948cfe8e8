"""A stand-in HTTP service and model server. Usage: http_server.py PORT FOLDER

POST /work answers twice its `x`, after `sleep` seconds or once the file `until` exists, with its
`status`. With `do` it fails instead: "drop", "cut" or "exit". Each run of an `id` is noted in the
file `runs`. Files in FOLDER steer one process:

    hang-PID    /health passes, but all work hangs
    busy-PID    work gets the status and Retry-After that the file holds
    fail-PID    work does what the file holds, as with `do`
    no-boot     do not listen until the file has gone
"""

import asyncio
import json
import os
import sys
from pathlib import Path

from aiohttp import web

port, folder = int(sys.argv[1]), Path(sys.argv[2])
PID = os.getpid()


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
    if busy := order("busy"):
        note("busy", PID)
        status, _, delay = busy.partition(" ")
        return web.Response(status=int(status), headers={"Retry-After": delay} if delay else {})
    if "id" in job:
        note("runs", f"{job['id']} {PID}")
    try:
        await wait_until(lambda: order("hang") is None)
        await wait_until(lambda: "until" not in job or (folder / job["until"]).exists())
        await asyncio.sleep(job.get("sleep", 0))
    except asyncio.CancelledError:
        note("cancelled", job.get("id"))
        raise
    failure = job.get("do") or order("fail")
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
    return web.json_response({"y": 2 * job.get("x", 0), "pid": PID}, status=job.get("status", 200))


async def chat(request):
    """Repeats the words of the last message. In a stream, each word after `|` waits for a file."""
    job = await request.json()
    text = job["messages"][-1]["content"]
    if (reply := await begin(request, job)) is not None:
        return reply
    common = {"id": str(PID), "created": 0, "model": job["model"]}
    if not job.get("stream"):
        message = {"role": "assistant", "content": text}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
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
    why = "tool_calls" if "tool_calls" in message else "stop"
    return web.json_response(
        {"id": "1", "created": 0, "model": job["model"], "object": "chat.completion"}
        | {"choices": [{"index": 0, "message": message, "finish_reason": why}]}
        | {"usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}}
    )


async def echo(request):
    seen = {"target": request.raw_path, "headers": dict(request.headers), "pid": PID}
    seen |= {"method": request.method, "size": len(await request.read())}
    if "redirect" in request.query:
        raise web.HTTPFound(request.query["redirect"])
    return web.json_response(seen, headers={"X-Mine": "kept", "Set-Cookie": "who=first"})


async def current(request):
    return web.Response(status=200 if (folder / f"weights-{PID}").exists() else 503)


async def main():
    await wait_until(lambda: not (folder / "no-boot").exists())
    app = web.Application(client_max_size=2**28)
    app.router.add_route("*", "/work", work)
    app.router.add_post("/v1/chat/completions", chat)
    app.router.add_post("/policy/v1/chat/completions", policy)
    app.router.add_get("/current", current)
    app.router.add_route("*", r"/{path:[\s\S]*}", echo)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
