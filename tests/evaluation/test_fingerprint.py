"""What shows two policies to be the same."""

import subprocess
import sys

import pytest

from envpool_mgr._evaluation.fingerprint import NoFingerprint, fingerprint

IMPORTS = "import dataclasses, functools, os, pathlib, socket, types, numpy as np\n"
# Each defines `act`, whose actions depend on N.
READABLE = [
    "act = lambda seen: N",
    "W = np.full(3, N)\nact = lambda seen: int(np.argmax(np.tanh(W @ seen)))",
    "def inner(): return [N for _ in 'a']\ndef act(seen): return inner()",
    "act = functools.partial(max, N)",
    "act = {'a': N, 'b': {'x', 'y', 'z'}}.get",
    "other = types.ModuleType('other')\nother.n = N\nact = lambda seen: other.n",
    "rng = np.random.default_rng()\nact = lambda seen: rng.integers(N)",
    "class Base: n = N\nclass act(Base):\n def __call__(self, seen): return self.n",
    "@dataclasses.dataclass\nclass P:\n n: int\n def f(self, seen): return self.n\nact = P(N).f",
    "class P:\n def __getstate__(self): return {}\nact = P()\nact.n, act.me = N, act",
]
WITH_TORCH = """
import torch
torch.manual_seed(N)
net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
@torch.no_grad()
def act(seen): return net(torch.as_tensor(seen)).argmax().item()
"""


def of(source, n=1):
    names = {"__name__": "__main__", "N": n}
    exec(IMPORTS + source, names)
    return fingerprint(names["act"])


@pytest.mark.parametrize("source", [*READABLE, pytest.param(WITH_TORCH, marks=pytest.mark.slow)])
def test_it_changes_with_the_data_and_only_then(source):
    assert of(source) == of(source) != of(source, 2)


def test_it_is_the_same_in_another_process():
    script = f"from {__name__} import *; print(*map(of, READABLE))"
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert output.split() == [of(source) for source in READABLE]


@pytest.mark.parametrize(
    "source",
    [
        "act = lambda seen: open('weights').read()",
        "act = lambda seen: np.loadtxt('weights')",
        "act = lambda seen: pathlib.Path('weights').read_text()",
        "act = lambda seen: os.environ['N']",
        "act = lambda seen: os.getenv('N')",
        "act = lambda seen: socket.socket()",
        "act = lambda seen: globals()['N']",
        "act = functools.cache(lambda seen: N)",
        "def act(seen):\n import weights",
        "class act:\n def __init__(self): self.weights = np.load('weights')",
    ],
)
def test_a_policy_that_may_look_elsewhere_has_none(source):
    with pytest.raises(NoFingerprint):
        of(source)
