"""The part of a pool that only its owner has: the runtime's thread, and its Unix socket."""

from __future__ import annotations

import asyncio
import logging
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from envpool_mgr._backends.base import Backend
from envpool_mgr._backends.endpoint import Endpoint
from envpool_mgr._core.rules import Rules
from envpool_mgr._errors import ConfigError
from envpool_mgr._forks import private
from envpool_mgr._loop_thread import AwakeLoop, call_from_thread, close_loop
from envpool_mgr._observe.log_dir import LogDir
from envpool_mgr._observe.status import PoolStatus
from envpool_mgr._pool import messages
from envpool_mgr._pool.registry import RESTORE_SECONDS, own_folder
from envpool_mgr._pool.roster import Roster
from envpool_mgr._pool.runtime import Runtime

logger = logging.getLogger("envpool_mgr.pool")

_CLOSE_SECONDS = 15.0
_MAX_FOLDER_CHARS = 70  # a socket's whole path must fit in 108 bytes


class Owner:
    """Runs a pool from construction until `close`. If its thread ends, so does every link.

    Attributes:
        last_status: How it stood when it was closed. A pool that has failed has none.
    """

    def __init__(
        self,
        backend: Backend,
        rules: Rules,
        log_dir: LogDir,
        *,
        prepare: Callable[[Endpoint], object] | None,
        stop_timeout: float,
        roster: Roster | None,
    ) -> None:
        self.pid = os.getpid()
        self.last_status: PoolStatus | None = None
        self._is_closing = False
        self._name = rules.name
        self._log_dir = log_dir
        self._patience = stop_timeout + _CLOSE_SECONDS
        # Only its owner can enter this folder, which is what keeps other users from the pool.
        short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_FOLDER_CHARS
        self._folder = tempfile.mkdtemp(prefix="envpool-mgr-", dir=None if short else "/tmp")
        self.address = os.path.join(self._folder, "pool.sock")
        self._listener = _listen(self.address)

        self.loop = AwakeLoop()
        self.loop.set_exception_handler(self._crashed)
        self.runtime = Runtime(
            self.loop,
            backend,
            rules,
            log_dir,
            prepare=prepare,
            stop_timeout=stop_timeout,
            folder=self._folder,
            roster=roster,
        )
        self._connections: set[_Connection] = set()
        self._thread = threading.Thread(target=self._run, name="envpool-runtime", daemon=True)
        self._thread.start()

    def expect_stop(self) -> None:
        """Journals no failure from a moment ago onwards. A signal handler may call it."""
        call_from_thread(self.loop, self.runtime.recorder.expect_stop)

    def close(self) -> None:
        self._is_closing = True
        call_from_thread(self.loop, lambda: self.runtime.close(self.loop.stop))
        self._thread.join(self._patience)
        if self._thread.is_alive():
            logger.warning("Pool %r is closed, but not every instance has stopped.", self._name)
            call_from_thread(self.loop, self.loop.stop)

    def _run(self) -> None:
        self._start_accepting()
        self.loop.call_soon(self.runtime.start)
        self.loop.call_soon(self._restore_files)
        try:
            self.loop.run_forever()
        finally:
            self.runtime.finished.set()
            if self._is_closing:
                self.last_status = self.runtime.status()
            close_loop(self.loop)
            self._listener.close()
            for connection in self._connections:
                connection.sock.close()
            self.runtime.recorder.flush()
            self.runtime.instances.stop_leftovers()
            shutil.rmtree(self._folder, ignore_errors=True)
            self._log_dir.close()

    def _restore_files(self, has_warned: bool = False) -> None:
        """A cleaner of /tmp removes what has not changed for some days."""
        try:
            if not os.path.exists(self.address):
                own_folder(Path(self._folder), "Have it removed.", is_secret=True)
                old, self._listener = self._listener, _listen(self.address)
                self.loop.remove_reader(old)
                old.close()
                self._start_accepting()
                logger.info("Pool %r listens again: its socket had been removed.", self._name)
            if self._log_dir.is_temporary and not self._log_dir.path.exists():
                own_folder(self._log_dir.path, "Have it removed.", is_secret=True)
            has_warned = False
        except (OSError, ConfigError) as error:
            if not has_warned:
                logger.warning("Pool %r cannot restore its files: %s", self._name, error)
            has_warned = True
        self.loop.call_later(RESTORE_SECONDS, self._restore_files, has_warned)

    def _start_accepting(self) -> None:
        self.loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            sock = private(self._listener.accept()[0])
        except BlockingIOError:
            return
        except OSError as error:  # out of descriptors, most likely
            logger.warning("Pool %r cannot take another holder: %s", self._name, error)
            self.loop.remove_reader(self._listener)
            self.loop.call_later(1.0, self._start_accepting)
            return
        self._connections.add(_Connection(sock, self.loop, self.runtime, self._connections.remove))

    def _crashed(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # The core's state is now unknown. Ending tells every holder; going on might hang them.
        logger.error("Pool %r has failed.", self._name, exc_info=context.get("exception"))
        loop.stop()


def _listen(address: str) -> socket.socket:
    listener = private(socket.socket(socket.AF_UNIX))
    try:
        listener.bind(address)
        os.chmod(address, 0o600)
        listener.listen(1024)
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener


class _Connection:
    """One holder's socket. A holder that does not read never blocks the loop."""

    def __init__(
        self,
        sock: socket.socket,
        loop: asyncio.AbstractEventLoop,
        runtime: Runtime,
        on_close: Callable[[_Connection], None],
    ) -> None:
        self.sock = sock
        self._loop = loop
        self._runtime = runtime
        self._on_close = on_close
        self._unpacker: messages.Unpacker[messages.Request] = messages.Unpacker(messages.Request)
        self._outbox = bytearray()
        self._holder = runtime.connect(self._send)
        sock.setblocking(False)
        loop.add_reader(sock, self._read)

    def _read(self) -> None:
        try:
            data = self.sock.recv(65536)
            requests = list(self._unpacker.feed(data))
        except BlockingIOError:
            return
        except (OSError, msgspec.DecodeError):
            data, requests = b"", []
        for request in requests:
            self._runtime.receive(self._holder, request)
        if not data or len(self._outbox) > messages.MAX_BACKLOG_BYTES:
            self._loop.remove_reader(self.sock)
            self._loop.remove_writer(self.sock)
            self.sock.close()
            self._on_close(self)
            self._runtime.disconnect(self._holder)

    def _send(self, reply: messages.Reply) -> None:
        waiting = bool(self._outbox)
        self._outbox += messages.pack_reply(reply)
        if not waiting and not self._flush():
            self._loop.add_writer(self.sock, self._resume)

    def _resume(self) -> None:
        if self._flush():
            self._loop.remove_writer(self.sock)

    def _flush(self) -> bool:
        try:
            del self._outbox[: self.sock.send(self._outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:  # it has gone, which the next read finds
            self._outbox.clear()
        return not self._outbox
