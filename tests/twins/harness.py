"""Runs an ordinary script bare, guarded, and guarded with kills, and compares the three.

To add a script, write it as a tutorial would, as a function of a `Run`, and call `twins`:

    def test_an_evaluation(tmp_path):
        def script(run):
            witness = run.witness  # a factory captures this, and not the run
            env = run.env(lambda: witness(gym.make("CartPole-v1")))
            ...
            run.episode(score, length)
            run.setting("gravity", env.get_wrapper_attr("gravity"))

        twins(script, tmp_path, kills=(5, 30))

The changed line is `run.env(factory)`, `run.vector(factories)` or, for any other class,
`run.pick(DummyVecEnv, ResilientVecEnv)`. Give it no option, and write no expected value. The script
starts in an empty folder, `run.folder`, with `random` and `np.random` seeded, and reports:

                                  guarded           guarded with kills
    run.setting(name, value)      as bare           as bare
    with run.error(name): ...     as bare           as bare
    run.score(name, value)        as bare           free, since a cut moves all that follows
    run.seeded(key, value)        as bare           as bare, but one may be missing for each kill
    run.episode(score, length)    as bare           an episode that the witness saw to its end
    the files in its folder       as bare           free: read them back, and report their episodes

Put `run.witness` around the env where it sees the rewards that the script counts. It also does the
killing: `kills=(5, 30)` kills the first env to reach the 5th step of its life, and the first to
reach its 30th. `witness.kill_once(name)` kills anywhere else. `kills=()` leaves out the third run.
"""

import contextlib
import copy
import random
import re
import zipfile
from collections.abc import Mapping

import gymnasium as gym
import numpy as np
import pytest

from envpool_mgr import ResilientEnv, ResilientVectorEnv
from tests.twins.witness import Witness


class Run:
    """One of the three runs of a script. `way` is "bare", "guarded" or "killed"."""

    def __init__(self, way, root, kills=()):
        self.way, self.folder, notes = way, root / way, root / f"{way}-witness"
        self.folder.mkdir()
        notes.mkdir()
        self.witness = Witness(notes, kills)
        self.settings, self.scores, self.by_seed, self.episodes = {}, {}, {}, []
        self._cleanup = contextlib.ExitStack()

    def pick(self, bare, guarded):
        return bare if self.way == "bare" else guarded

    def env(self, factory):
        return self.closing(factory() if self.way == "bare" else ResilientEnv(factory))

    def vector(self, factories, **arguments):
        kind = self.pick(gym.vector.SyncVectorEnv, ResilientVectorEnv)
        return self.closing(kind(factories, **arguments))

    def closing(self, env):
        """Closes it when the script ends, before the files are compared."""
        self._cleanup.callback(env.close)
        return env

    def setting(self, name, value):
        self.settings.setdefault(name, []).append(copy.deepcopy(value))

    def score(self, name, value):
        self.scores.setdefault(name, []).append(copy.deepcopy(value))

    def seeded(self, key, value):
        """What a whole episode gave, which depends on `key` alone."""
        self.by_seed[key] = copy.deepcopy(value)

    def episode(self, score, length=None):
        self.episodes.append((float(score), None if length is None else int(length)))

    @contextlib.contextmanager
    def error(self, name):
        """The block must raise, and its error is a setting."""
        with pytest.raises(Exception) as caught:  # noqa: PT011  (the bare run says which)
            yield
        self.setting(name, (caught.type, str(caught.value)))

    def play(self, script):
        random.seed(0)
        np.random.seed(0)
        with pytest.MonkeyPatch.context() as patch, self._cleanup:
            patch.chdir(self.folder)
            script(self)
        return self

    def files(self, readers):
        paths = (path for path in sorted(self.folder.rglob("*")) if path.is_file())
        found = {}
        for path in paths:
            read = next(read for pattern, read in readers if path.match(pattern))
            if read is not None:
                found[str(path.relative_to(self.folder))] = read(path)
        return found


def twins(script, root, *, kills=(), counts_every_episode=True, readers=None):
    """Returns the runs. It fails unless they agree, and every kill has happened.

    Args:
        counts_every_episode: False if the script stops counting while its envs go on.
        readers: From a pattern of file names to a function of the path that gives what to compare,
            or to None for files to leave out.
    """
    readers = [*(readers or {}).items(), *_READERS]
    bare, guarded = Run("bare", root).play(script), Run("guarded", root).play(script)
    assert bare.settings or bare.scores or bare.by_seed or bare.episodes, "it reports nothing"
    for part in ("settings", "scores", "by_seed", "episodes"):
        assert_same(getattr(bare, part), getattr(guarded, part), f"guarded {part}")
    assert_same(bare.files(readers), guarded.files(readers), "guarded files")
    if not kills:
        return bare, guarded

    killed = Run("killed", root, kills).play(script)
    deaths = killed.witness.deaths()
    assert deaths >= len(kills), f"only {deaths} of the kills have happened"
    assert_same(bare.settings, killed.settings, "killed settings")
    kept = {key: value for key, value in bare.by_seed.items() if key in killed.by_seed}
    assert_same(kept, killed.by_seed, "killed by_seed")
    assert len(bare.by_seed) - len(kept) <= deaths, "more episodes are missing than were cut"
    if bare.episodes:
        for run in (bare, killed):
            _assert_whole(run, counts_every_episode)
    return bare, guarded, killed


def assert_same(bare, other, where):
    """In type, dtype and value."""
    assert type(bare) is type(other), f"{where}: {other!r}, but bare {bare!r}"
    if isinstance(bare, Mapping):
        assert bare.keys() == other.keys(), f"{where}: {list(other)}, but bare {list(bare)}"
        for key in bare:
            assert_same(bare[key], other[key], f"{where}[{key!r}]")
    elif isinstance(bare, list | tuple):
        assert len(bare) == len(other), f"{where}: {other!r}, but bare {bare!r}"
        for index, pair in enumerate(zip(bare, other, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(bare, np.ndarray) and bare.dtype == object:
        assert_same(bare.tolist(), other.tolist(), where)
    elif hasattr(bare, "__array__") or isinstance(bare, float):
        np.testing.assert_array_equal(np.asarray(other), np.asarray(bare), where, strict=True)
    else:
        assert bare == other, f"{where}: {other!r}, but bare {bare!r}"


def _assert_whole(run, counts_every_episode):
    assert run.episodes, f"{run.way}: no episode was counted"
    left = run.witness.whole_episodes()
    for score, length in run.episodes:
        near = pytest.approx(score, rel=1e-5, abs=1e-5)  # trainers add up in float32, or round
        match = next((each for each in left if each[0] == near and length in (None, each[1])), None)
        assert match, f"{run.way}: it counts {(score, length)}, which is no whole episode: {left}"
        left.remove(match)
    assert not (counts_every_episode and left), f"{run.way}: whole episodes are lost: {left}"


def _without_times(path):
    """A monitor's file has the time in its first line, and in its third column."""
    header, *rows = path.read_text().splitlines() or [""]
    rows = [row.split(",") for row in rows]
    return re.sub(r'"t_start": [\d.]+', "", header), [row[:2] + row[3:] for row in rows]


def _names_inside(path):
    """A checkpoint holds times and addresses. Load it, and report its weights as a score."""
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


_READERS = [
    ("*monitor.csv", _without_times),
    ("*.zip", _names_inside),
    ("events.out.tfevents.*", None),
    ("*", lambda path: path.read_bytes()),
]
