"""Real container engines, as an ordinary user has them.

No registry is needed: an image is an empty root, into which this machine's Python is mounted.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT, is_alive, kill, until

IMAGE = "localhost/sim"
MOUNTS = sorted({"/usr", *map(os.path.realpath, (sys.prefix, sys.base_prefix, ROOT))})


@contextlib.contextmanager
def ordinary_user(uid=65534):
    """A home folder, and the words that run a command as its user: us, unless we are root."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # pytest's are closed to other users
        words = ["env", f"HOME={home}", f"TMPDIR={home}", f"ENVPOOL_MGR_RUN_DIR={home}/pools"]
        if os.getuid() == 0:
            os.chown(home, uid, uid)
            words = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *words]
        if subprocess.run([*words, "test", "-x", sys.executable, "-a", "-r", __file__]).returncode:
            pytest.skip("an ordinary user may not read this Python, or this checkout")
        yield Path(home), words


def empty_root(folder):
    for name in ("usr", "etc", "tmp", "var/tmp", "proc", "dev", "sys"):
        (folder / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (folder / name).symlink_to(f"usr/{name}")
    return folder


class Podman:
    """Rootless podman with storage of its own, as after a boot. Its image has a volume.

    `bin` holds a `podman` that runs it as its user, and the same under the name `docker`.
    """

    def __init__(self, home, user):
        self.home, self.bin, self._program = home, home / "bin", shutil.which("podman")
        places = {"RUNTIME_DIR": "run", "CONFIG_HOME": "config", "DATA_HOME": "data"}
        variables = [f"XDG_{name}={home / place}" for name, place in places.items()]
        self.user = [*user, *variables, "USER=tester"]
        folders = [home / "run", home / "config", home / "config/containers"]
        subprocess.run([*user, "mkdir", "-m700", *folders], check=True)
        (home / "config/containers/containers.conf").write_text(
            f"[containers]\nvolumes = {json.dumps([f'{at}:{at}:ro' for at in MOUNTS])}\n"
            'netns = "host"\n'
            '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n'
        )
        self.bin.mkdir()
        (self.bin / "podman").write_text(
            f'#!/bin/sh\nexec {shlex.join([*self.user, self._program])} "$@"\n'
        )
        (self.bin / "podman").chmod(0o755)
        (self.bin / "docker").symlink_to("podman")

    def __call__(self, *words):
        argv = [self.bin / "podman", *words]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=60, cwd="/")
        assert done.returncode == 0, done.stderr
        return done.stdout

    def containers(self):
        """With those of which only the storage is left."""
        return self("ps", "--all", "--external", "--quiet").split()

    def volumes(self):
        return self("volume", "ls", "--quiet").split()

    def pause_process(self):
        return int((self.home / "run/libpod/tmp/pause.pid").read_text())

    def end_pause_process(self):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            kill(pause := self.pause_process())
            (self.home / "run/libpod/tmp/pause.pid").unlink()
            until(lambda: not is_alive(pause))

    @contextlib.contextmanager
    def daemon(self):
        """Yields the words of a client. The containers are then the daemon's, as Docker's are."""
        path = self.home / "run/daemon.sock"
        argv = [self.bin / "podman", "system", "service", "--time=0", f"unix://{path}"]
        with subprocess.Popen(argv, cwd="/", stderr=subprocess.DEVNULL) as daemon:
            try:
                until(path.exists)
                yield ["podman", "--url", f"unix://{path}"]
            finally:
                for process in psutil.Process(daemon.pid).children():
                    process.terminate()
                daemon.terminate()


@contextlib.contextmanager
def rootless_podman():
    if not (shutil.which("podman") and shutil.which("runc")):
        pytest.skip("it needs podman and runc")
    # Podman names its shared memory for the user, so each worker of pytest is another user.
    uid = os.getuid() or 2**22 + os.getpid()
    with ordinary_user(uid) as (home, user):
        podman = Podman(home, user)
        podman.locks = Path(f"/dev/shm/libpod_rootless_lock_{uid}")

        def as_after_a_boot():
            podman.end_pause_process()
            if uid != os.getuid():
                podman.locks.unlink(missing_ok=True)

        try:
            tar = shutil.make_archive(str(home / "image"), "tar", empty_root(home / "root"))
            try:
                podman("import", "--change=VOLUME /data", tar, IMAGE)
                podman("run", "--rm", IMAGE, "true")
            except AssertionError as error:
                pytest.skip(f"rootless podman cannot run here: {error}")
            as_after_a_boot()
            yield podman
            podman("rm", "--all", "--force", "--time=0")
        finally:
            as_after_a_boot()
