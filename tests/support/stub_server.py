"""A stand-in simulator: one line in, one line out. Usage: stub_server.py PORT FOLDER [FLAG...]

Files in FOLDER steer it while it runs:

    no-start    exit at once with code 3
    no-boot     do not listen until the file has gone
    hang-PID    pings are answered, but all work hangs
    deaf-PID    pings are not answered
    outage      exit on any reset

The flag `one-client` serves a single connection at a time. With `one-episode` it exits normally
after its fifth step, as it does on the line `leave`. A reset with seed 13 ends the process.
"""

import os
import socketserver
import sys
import time

port, folder, *flags = sys.argv[1:]
leaked = []


def is_set(name):
    return os.path.exists(os.path.join(folder, name))


def wait_while(name):
    while is_set(name):
        time.sleep(0.005)


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        steps = 0
        for line in self.rfile:
            word, _, argument = line.decode().strip().partition(" ")
            wait_while(f"deaf-{os.getpid()}" if word == "ping" else f"hang-{os.getpid()}")
            if word == "reset":
                if argument == "13" or is_set("outage"):
                    print(f"fatal: cannot load scenario {argument}", flush=True)
                    os._exit(4)
                steps = 0
            elif word == "step":
                steps += 1
            elif word == "leak":
                leaked.append(b"x" * int(argument))
            self.wfile.write(f"{os.getpid()} {steps}\n".encode())
            if word == "leave" or (steps == 5 and "one-episode" in flags):
                os._exit(0)


if is_set("no-start"):
    print("fatal: no such map", flush=True)
    sys.exit(3)
wait_while("no-boot")
kind = socketserver.TCPServer if "one-client" in flags else socketserver.ThreadingTCPServer
kind.allow_reuse_address = kind.daemon_threads = True
kind.request_queue_size = 128
with kind(("127.0.0.1", int(port)), Handler) as server:
    server.handle_error = lambda *_: None
    print(f"listening on {server.server_address[1]}", flush=True)
    server.serve_forever()
