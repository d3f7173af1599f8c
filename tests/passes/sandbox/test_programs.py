"""Small generated programs train with and without a plan, and must end the same.

Each is a choice of where a number lives, how the step uses it, when it changes, and how the
planner is entered. `PROGRAMS=2000 pytest tests/passes/sandbox` tries more of them.
"""

import os
import random
import sys
import types

import pytest

from tests.meter import assert_same, seed, state_of

STEPS = 10

# In the module `utils`: a definition, an expression for the number, and a statement that moves it.
PLACES = {
    "global": ("n = 0", "utils.n", "utils.n += 1"),
    "global of a function": (
        "n = 0\ndef bump():\n    global n\n    n += 1",
        "utils.n",
        "utils.bump()",
    ),
    "closure": (
        "def make(n=0):\n    def bump(by):\n        nonlocal n\n        n += by\n        return n\n"
        "    return bump\nbump = make()",
        "utils.bump(0)",
        "utils.bump(1)",
    ),
    "default argument": (
        "def bump(by, n=[0]):\n    n[0] += by\n    return n[0]",
        "utils.bump(0)",
        "utils.bump(1)",
    ),
    "class": ("class Clock:\n    n = 0", "utils.Clock.n", "utils.Clock.n += 1"),
    "slots": (
        "@dataclasses.dataclass(slots=True)\nclass Clock:\n    n: int = 0\nclock = Clock()",
        "utils.clock.n",
        "utils.clock.n += 1",
    ),
    "attribute by a computed name": (
        "class Meter:\n    n = 0\n    def update(self):\n        self.n += 1\n"
        "meters = types.SimpleNamespace(train_meter=Meter())\nsplit = 'train'",
        "getattr(utils.meters, utils.split + '_meter').n",
        "getattr(utils.meters, utils.split + '_meter').update()",
    ),
    "container by a computed name": (
        "logs = types.SimpleNamespace(log_0={'n': 0})\ndef log(at):\n"
        "    return getattr(logs, f'log_{at}')",
        "utils.log(0)['n']",
        "utils.log(0)['n'] += 1",
    ),
    "file": ("file = io.StringIO('a' * 999)", "utils.file.tell()", "utils.file.read(1)"),
    "job in a pool": (
        "n, pool = [0], concurrent.futures.ThreadPoolExecutor(1)\ndef job():\n    n[0] += 1",
        "utils.n[0]",
        "utils.pool.submit(utils.job).result()",
    ),
    "tensor that is set": ("n = torch.zeros(())", "int(utils.n)", "utils.n.set_(utils.n + 1)"),
    "late attribute": (
        "config = types.SimpleNamespace()",
        "getattr(utils.config, 'n', 0)",
        "setattr(utils.config, 'n', getattr(utils.config, 'n', 0) + 1)",
    ),
    "counter": ("seen = collections.Counter()", "utils.seen[3]", "utils.seen[3] += 1"),
    "ordered dict": (
        "table = collections.OrderedDict.fromkeys(range(7))",
        "next(iter(utils.table))",
        "utils.table.move_to_end(next(iter(utils.table)))",
    ),
    "long list": ("log = [0] * 200_000", "len(utils.log) % 7", "utils.log.append(0)"),
    "deep": (
        "deep = functools.reduce(lambda inner, _: {'in': inner}, range(20), [0])\n"
        "def bottom(at):\n    return bottom(at['in']) if isinstance(at, dict) else at",
        "utils.bottom(utils.deep)[0]",
        "utils.bottom(utils.deep)[0] += 1",
    ),
    "heap": ("heap = list(range(999))", "utils.heap[0]", "heapq.heappop(utils.heap)"),
    "queue": (
        "jobs = queue.Queue()\nfor n in range(999):\n    jobs.put(n)",
        "utils.jobs.qsize()",
        "utils.jobs.get()",
    ),
    "simple queue": ("jobs = queue.SimpleQueue()", "utils.jobs.qsize()", "utils.jobs.put(0)"),
    "dataset": (
        "class Rows(torch.utils.data.Dataset):\n    n = 0\n    def __getitem__(self, at):\n"
        "        self.n += at\n        return self.n\nrows = Rows()",
        "utils.rows[0]",
        "utils.rows[1]",
    ),
    "thread local": (
        "local = threading.local()\nlocal.n = 0",
        "utils.local.n",
        "utils.local.n += 1",
    ),
    "context": (
        "n = contextvars.ContextVar('n')\nn.set(0)",
        "utils.n.get()",
        "utils.n.set(utils.n.get() + 1)",
    ),
    "array": ("n = np.zeros(3, int)", "int(utils.n[1])", "utils.n[1] += 1"),
    "tensor": ("n = torch.zeros(())", "int(utils.n)", "utils.n.add_(1)"),
    "tensor's data": ("n = torch.zeros(())", "int(utils.n)", "utils.n.data = utils.n + 1"),
    "NumPy's generator": (
        "n, rng = 0, np.random.default_rng(0)",
        "utils.n",
        "utils.n = int(utils.rng.integers(99))",
    ),
    "Python's generator": (
        "n, draw = 0, random.Random(0).randrange",
        "utils.n",
        "utils.n = utils.draw(99)",
    ),
    "torch's generator": (
        "n, rng = 0, torch.Generator()",
        "utils.n",
        "utils.n = int(torch.randint(99, (), generator=utils.rng))",
    ),
    "count": ("n, ticks = 0, itertools.count()", "utils.n", "utils.n = next(utils.ticks)"),
    "generator": (
        "n, ticks = 0, (3 * n for n in range(999))",
        "utils.n",
        "utils.n = next(utils.ticks)",
    ),
    "loader": (
        "n, ticks = 0, iter(torch.utils.data.DataLoader(range(999)))",
        "utils.n",
        "utils.n = int(next(utils.ticks))",
    ),
    "cache that draws": (
        "n = 0\n@functools.lru_cache(999)\ndef noise(key):\n    return random.randrange(99)",
        "utils.noise(utils.n)",
        "utils.n += 1",
    ),
}
USES = {
    "factor": "h * (1 + n % 5 / 8)",
    "dropout": "F.dropout(h, (1 + n % 3) / 8)",
    "branch": "h.sin() if n % 2 else h.cos() * h",
    "tensor": "h * torch.tensor([1 + n % 4 / 8] * h.shape[1])",
    "repeats": "functools.reduce(lambda h, _: F.silu(h), range(1 + n % 3), h)",
    "only kept": "h",
}
# The statement goes in the forward, in a hook of backward, before step 7, or before each backward.
TIMES = ("in_forward", "in_backward", "late", "before_backward")
OPTIMIZE = "planner.optimize(model, data(0), {}, loss_fn=torch.mean, **quick).apply(model)"
ENTRIES = {
    "optimize": OPTIMIZE.format("'min', offload=False"),
    "mild": OPTIMIZE.format("'85%', offload=False"),
    "offload": OPTIMIZE.format("'80%', recompute=False, offload_dir=folder"),
    "modules": OPTIMIZE.format("'min', regions='modules'"),
    "states": OPTIMIZE.format(
        "'min', optimizer=optimizer, offload_states=True, offload_dir=folder"
    ),
    "measure": "planner.measure(model, data(0), loss_fn=torch.mean, optimizer=optimizer)",
    "within": "loss_of = planner.within('80%', optimizer=optimizer, **quick)(loss_of)",
}
IMPORTS = """
import collections, contextvars, dataclasses, functools, heapq, itertools, queue, random
import concurrent.futures, io, threading, types
import numpy as np, torch
from torch import nn
from torch.nn import functional as F
"""
PROGRAM = """
import planner, utils

def move():
    {move}

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(16, 96), nn.Linear(16, 96), nn.Linear(96, 16)

    def forward(self, x):
        h, n = F.silu(self.gate(x)) * self.up(x), {number}
        if time == "in_forward":
            move()
        elif time == "in_backward":
            h.register_hook(lambda _: move())
        return x + self.down({use})

def data(step):
    rows = 256 if step < 5 else 192
    return torch.randn(rows, 16, generator=torch.Generator().manual_seed(step))

model, quick = nn.Sequential(Block(), Block(), Block()), dict(time_limit=0.05)
optimizer, losses = torch.optim.AdamW(model.parameters()), []
loss_of = lambda x: model(x).mean()
{entry}
for step in range({steps}):
    if time == "late" and step == 7:
        move()
    loss = loss_of(data(step))
    if time == "before_backward":
        move()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
move()
left = {number}
"""


def programs():
    rng, places = random.Random(0), list(PLACES)
    for number in range(int(os.environ.get("PROGRAMS", 2 * len(places)))):
        # The first round changes each place in the forward, where planning runs into it.
        time = TIMES[0] if number < len(places) else rng.choice(TIMES)
        yield places[number % len(places)], rng.choice(list(USES)), time, rng.choice(list(ENTRIES))


def run(place, use, time, entry, folder, monkeypatch):
    (definition, number, move), utils = PLACES[place], types.ModuleType("utils")
    monkeypatch.setitem(sys.modules, "utils", utils)
    seed(0)
    exec(IMPORTS + definition, vars(utils))
    source = PROGRAM.format(move=move, number=number, use=USES[use], entry=entry, steps=STEPS)
    exec(IMPORTS + source, main := {"__name__": "main", "time": time, "folder": folder})
    return {"losses": main["losses"], "left": main["left"], **state_of(main["model"])}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::planner.PlanWarning")
@pytest.mark.parametrize(("place", "use", "time", "entry"), list(programs()))
def test_a_program_ends_the_same(place, use, time, entry, tmp_path, monkeypatch):
    expected = run(place, use, time, "", tmp_path, monkeypatch)
    try:
        actual = run(place, use, time, ENTRIES[entry], tmp_path, monkeypatch)
    except RuntimeError as error:
        # Only a module that runs twice may find that its second run is another.
        if not (entry == "modules" and time != "late" and type(error).__module__ == "planner"):
            raise
    else:
        assert_same(actual, expected)
