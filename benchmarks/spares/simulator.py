"""A stand-in simulator that takes 5 s to boot and 10 ms to step. Usage: simulator.py PORT FOLDER

It leaves a file for each client that has stepped, so that faults hit the servers in use. After
SIGUSR1 its work hangs, while it still answers a probe.
"""

import os
import signal
import socketserver
import sys
import threading
import time
from pathlib import Path


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        steps, mark = 0, Path(sys.argv[2], f"in-use-{os.getpid()}")
        for line in self.rfile:
            if line != b"ping\n":
                is_working.wait()
            if line == b"step\n":
                time.sleep(0.01)
                steps += 1
            elif line == b"reset\n":
                steps = 0
                mark.touch()
            self.wfile.write(b"%d\n" % steps)


is_working = threading.Event()
is_working.set()
signal.signal(signal.SIGUSR1, lambda *_: is_working.clear())
time.sleep(5)
with socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Handler) as server:
    server.handle_error = lambda *_: None
    server.serve_forever()
