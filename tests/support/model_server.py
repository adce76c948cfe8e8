"""A stand-in for vLLM 0.36, with prime-rl's routes, and for SGLang 0.5. It runs no model.

Usage: model_server.py vllm|sglang PORT FOLDER [API-KEY]

Its routes, statuses and refusals follow those servers' source. Weights and adapters are folders
with a file `version`, and each generation says which versions it came from. Each request but
/health is noted in the file `heard`. Files in FOLDER steer one process:

    stuck-PID     the engine does nothing, while /health passes
    busy-PID      the cache cannot be emptied
    once-PID      the next call to that route gets this: "ROUTE STATUS", or "ROUTE drop"
    health-PID    /health takes so many seconds, in SGLang
"""

import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

kind, port, folder, key = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:]
PID = os.getpid()
ALL_MEMORY = ["weights", "kv_cache", "cuda_graph"]
state = {"weights": 0, "adapters": {}, "paused": False, "released": [], "aborts": 0}
engine = threading.Lock()  # it takes one order at a time, as a real one does


def order(name):
    try:
        return (folder / f"{name}-{PID}").read_text()
    except FileNotFoundError:
        return None


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def note(name, text):
    with (folder / name).open("a") as file:
        file.write(f"{text}\n")


def crash(why):
    note("crashes", why)
    os._exit(1)


def version_in(path):
    try:
        return int(Path(path, "version").read_text())
    except FileNotFoundError:
        return None


def generate(job):
    aborts, ends_at = state["aborts"], time.monotonic() + job.get("seconds", 0)
    if state["released"]:
        crash("work without memory")

    def is_done():
        is_held = order("stuck") is not None or state["paused"]
        is_due = time.monotonic() >= ends_at and (folder / job.get("until", "")).exists()
        return is_due and not is_held

    wait_until(lambda: is_done() or state["aborts"] > aborts)
    why = "abort" if state["aborts"] > aborts else "stop"
    made_by = {"pid": PID, "weights": state["weights"], "adapters": dict(state["adapters"])}
    if kind == "sglang":
        return 200, {"meta_info": {"finish_reason": {"type": why}}, **made_by}
    return 200, {"choices": [{"finish_reason": why}], **made_by}


def load_weights(path):
    if (version := version_in(path)) is None:
        return (400, {"success": False}) if kind == "sglang" else (500, {"error": "no such folder"})
    state["weights"] = version
    return 200, {"success": True}


def load_adapter(job, *, in_place):
    if job["lora_name"] in state["adapters"] and not in_place:
        return 400, {"error": "it has already been loaded"}
    if (version := version_in(job["lora_path"])) is None:
        return 400 if kind == "sglang" else 404, {"error": "no adapter found"}
    state["adapters"][job["lora_name"]] = version
    return 200, {"status": "ok"}


def change(route, job):
    """The routes that go through the engine."""
    match kind, route:
        case ("vllm", "/update_weights") | ("sglang", "/update_weights_from_disk"):
            if "weights" in state["released"]:
                crash("weights without memory")
            return load_weights(job.get("weight_dir") or job["model_path"])
        case "vllm", "/collective_rpc":
            path = job.get("kwargs", {}).get("weights_path")
            if job["method"] == "reload_weights" and path:
                return load_weights(path)
        case _, "/load_lora_adapter" | "/v1/load_lora_adapter":
            return load_adapter(job, in_place=(kind, route) == ("vllm", "/load_lora_adapter"))
        case _, "/unload_lora_adapter" | "/v1/unload_lora_adapter":
            if state["adapters"].pop(job["lora_name"], None) is None:
                return 404, {"error": "no such adapter"}
        case ("vllm", "/pause" | "/resume") | (_, "/pause_generation" | "/continue_generation"):
            state["paused"] = "pause" in route
            state["aborts"] += state["paused"] and job.get("mode", "abort") == "abort"
        case "sglang", "/release_memory_occupation":
            state["released"] += job.get("tags") or ALL_MEMORY
        case "sglang", "/resume_memory_occupation":
            for tag in job.get("tags") or ALL_MEMORY:
                if tag not in state["released"]:
                    crash("memory that was never released")
                state["released"].remove(tag)
        case "vllm", "/reset_prefix_cache":
            return 200, {"success": order("busy") is None}
        case "sglang", "/flush_cache":
            return 200 if order("busy") is None else 400, {}
        case _:
            return 404, {"detail": "Not Found"}
    return 200, {"status": "ok"}


def answer(route, job):
    if route == "/health":
        if kind == "sglang" and state["released"]:
            crash("a probe without memory")
        time.sleep(float(order("health") or 0))
        return 200, {}
    if route == "/v1/models":
        return 200, {"object": "list", "data": [{"id": "policy", "owned_by": kind}]}
    if route == "/metrics":
        name = f"{kind}:num_preemptions_total"
        labels = '{engine="0",model_name="policy"}' if kind == "vllm" else ""
        return 200, f"# HELP {name} So far.\n# TYPE {name} counter\n{name}{labels} {PID}\n"
    if route in ("/abort_request", "/abort_requests"):
        state["aborts"] += 1
        return 200, {}
    if route.endswith(("/generate", "/completions", "/completions/tokens", "/score")):
        return generate(job)
    with engine:
        wait_until(lambda: order("stuck") is None)
        return change(route, job)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        _, _, route, query, _ = urlsplit(self.path)
        job = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        job |= {name: values[0] for name, values in parse_qs(query).items() if name != "tags"}
        is_open = route in ("/health", "/metrics") or (kind == "vllm" and route[:3] != "/v1")
        if route != "/health":
            note("heard", f"{route} {PID} {job.get('method', job.get('id', '-'))}")
        once, _, mishap = (order("once") or "").partition(" ")
        if key and not is_open and self.headers.get("Authorization") != f"Bearer {key[0]}":
            status, reply = 401, {"error": "Unauthorized"}
        elif once == route:
            (folder / f"once-{PID}").unlink()
            if mishap == "drop":
                self.close_connection = True
                return
            status, reply = int(mishap), {"error": "a mishap"}
        else:
            status, reply = answer(route, job)
        body = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = handle_any

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


wait_until(lambda: not (folder / "no-boot").exists())
server = Server(("127.0.0.1", port), Handler)
print(server.server_port, flush=True)
server.serve_forever()
