"""A stand-in for a container engine: a daemon that owns the servers, and its `docker` command.

It knows only the flags that we use. As with Docker, a container outlives a `run` that is killed,
a name can be taken once, and `rm --force` of a name that is not there succeeds.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading


class Daemon(socketserver.ThreadingUnixStreamServer):
    """Each image is the folder `images[name]`. With `trouble`, each `rm` fails or hangs."""

    def __init__(self, folder):
        super().__init__(str(folder / "engine.sock"), _Handler)
        self.containers, self.runs, self.removals, self.images = {}, [], [], {}
        self.trouble, self.closing = None, threading.Event()
        self.bin = folder / "engine"
        self.bin.mkdir()
        (self.bin / "docker").write_text(
            f'#!/bin/sh\nexec {sys.executable} -IS {__file__} {self.server_address} "$@"\n'
        )
        (self.bin / "docker").chmod(0o755)
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()

    def run(self, words):
        parser = argparse.ArgumentParser(allow_abbrev=False)
        for switch in ("--rm", "--init"):
            parser.add_argument(switch, action="store_true")
        for option in ("--name", "--network", "--gpus", "image"):
            parser.add_argument(option)
        parser.add_argument("--env", action="append")
        parser.add_argument("command", nargs=argparse.REMAINDER)
        order = parser.parse_args(words)
        if order.name in self.containers:
            return 125
        self.runs.append(order)
        server = self.containers[order.name] = subprocess.Popen(
            order.command, cwd=self.images.get(order.image), start_new_session=True
        )
        code = server.wait()
        return code if code >= 0 else 128 - code

    def rm(self, words):
        force, name = words
        assert force in ("-f", "--force")
        self.removals.append(name)
        if self.trouble == "hangs":
            self.closing.wait(100)
            return 1
        if self.trouble == "fails":
            return 1
        self._remove(name)
        return 0

    def server_close(self):
        self.shutdown()
        self.closing.set()
        for name in list(self.containers):
            self._remove(name)
        super().server_close()

    def _remove(self, name):
        if (server := self.containers.get(name)) is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
            self.containers.pop(name, None)


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError, json.JSONDecodeError):  # its client may be killed
            verb, *words = json.loads(self.rfile.readline())
            self.wfile.write(b"%d" % getattr(self.server, verb)(words))


if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.connect(sys.argv[1])
        daemon.sendall(json.dumps(sys.argv[2:]).encode() + b"\n")
        code = int(daemon.recv(10))
    if code == 1:
        print("Error response from daemon", file=sys.stderr)
    sys.exit(code)
