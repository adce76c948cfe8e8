"""A stand-in for a sandbox or a judge. Usage: sandbox_server.py PORT FOLDER

POST /run adds `add` to the total of its `session`, after `sleep` seconds. With `do` it "exits",
"hangs", "fails" with 500, "wedges" so that all later work fails, or tells the "time". `status` and
`score` set those of the reply. POST /reset forgets the totals. Files in FOLDER steer it:

    serial       it works on one call at a time
    outage       all work gets 500
    status-PID   all work gets the status that the file holds
    slow-PID     all work takes the seconds that the file holds
"""

import contextlib
import gzip
import json
import os
import sys
import threading
import time
import uuid
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

port, folder = int(sys.argv[1]), Path(sys.argv[2])
totals, turn, wedged = Counter(), threading.Lock(), threading.Event()


def order(name):
    with contextlib.suppress(FileNotFoundError):
        return (folder / f"{name}-{os.getpid()}").read_text()
    return None


def run(job, cookie):
    time.sleep(job.get("sleep", 0) + float(order("slow") or 0))
    if (do := job.get("do")) == "exits":
        os._exit(9)
    if do == "hangs":
        threading.Event().wait()
    if do == "wedges":
        wedged.set()
    if do == "fails" or wedged.is_set() or (folder / "outage").exists():
        return 500, {"error": "it broke"}
    if (status := int(order("status") or job.get("status", 200))) != 200:
        return status, {"error": "no"}
    if cookie is not None and cookie not in totals:
        return 404, {"error": "no such session"}
    totals[session := cookie or job.get("session")] += job.get("add", 0)
    said = {"time": time.time()} if do == "time" else {}
    return 200, {"total": totals[session], "score": job.get("score"), **said}


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        if self.path == "/moved":
            return self.answer(307, {}, Location=f"http://{self.headers['Host']}/seen")
        return self.answer(200, {"path": self.path, "key": self.headers["Authorization"]})

    def do_POST(self):
        job = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        if self.path == "/reset":
            totals.clear()
            return self.answer(int(order("status") or 200), {})
        if self.path == "/login":
            totals[cookie := f"id={uuid.uuid4().hex}"] = 0
            return self.answer(200, {}, **{"Set-Cookie": cookie})
        with turn if (folder / "serial").exists() else contextlib.nullcontext():
            return self.answer(*run(job, self.headers["Cookie"]))

    def answer(self, status, reply, **headers):
        body = json.dumps(reply).encode()
        if self.path.endswith("packed"):
            body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
        self.send_response_only(status)
        headers |= {"Content-Type": "application/json", "Content-Length": len(body)}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """A client has left."""


Server(("127.0.0.1", port), Handler).serve_forever()
