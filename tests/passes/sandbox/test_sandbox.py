"""Planning runs the step, and leaves no trace of that. See also `test_programs.py`."""

import collections
import cProfile
import functools
import gc
import itertools
import queue
import sqlite3
import sys
import threading
import time
import types
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor

from planner import PlannerError, within
from tests.meter import assert_same, mean_square
from tests.rig import data, network, one_step, plan_for, run


def plan_with(effect, setup=None):
    """`effect(h)` runs in each layer."""
    return plan_for(network(lambda layer, h: (effect(h), h)[1], setup), "100%")


@contextmanager
def meanwhile(work):
    """Yields a function that makes another thread do `work()`, and waits for that."""
    asked, done, is_over = threading.Semaphore(0), threading.Semaphore(0), threading.Event()

    def serve():
        while asked.acquire() and not is_over.is_set():
            work()
            done.release()

    (thread := threading.Thread(target=serve)).start()
    try:
        yield lambda *_: (asked.release(), done.acquire())
    finally:
        is_over.set()
        asked.release()
        thread.join()


def test_state_that_cannot_be_put_back_is_refused_with_its_op_and_line():
    rows = sqlite3.connect(":memory:").execute("values " + ",".join(f"({n})" for n in range(99)))
    with pytest.raises(PlannerError, match=r"mul at test_sandbox.py:\d+ gets other arguments"):
        plan_with(lambda h: h * rows.fetchone()[0])
    with pytest.raises(PlannerError, match=r"add at test_sandbox.py:\d+ reads other values"):
        plan_with(lambda h: h + torch.tensor(rows.fetchone()[0]))
    with pytest.raises(PlannerError, match="a clock"):
        plan_with(lambda h: h * time.time())


def test_a_step_that_seeds_itself_from_the_system_is_planned():
    assert plan_with(lambda h: h * np.random.default_rng().random()).decisions


def test_an_iterator_that_the_loop_holds_too_is_refused_with_its_items_left():
    items = (n for n in range(9))
    with pytest.raises(PlannerError, match="also held elsewhere"):
        within("1GB")(lambda items, model: model(data()).sum() * next(items))(items, network())
    assert next(items) == 0


def echo():
    while True:
        yield (yield)


@pytest.mark.parametrize(
    "make",
    [
        lambda: itertools.count().__next__,
        lambda: functools.partial(next, (n for n in range(99))),
        lambda: functools.partial(next, enumerate(iter([0] * 99))),
        lambda: functools.partial(np.random.default_rng(0).spawn, 1),
        lambda: (lambda it: lambda: it.send(None))(echo()),
    ],
    ids=["count", "generator", "list", "spawn", "send"],
)
def test_what_changes_no_op_but_cannot_be_put_back_is_refused_too(make):
    advance = make()
    with pytest.raises(PlannerError, match=r"(?i)at test_sandbox.py:\d+.*cannot take back"):
        plan_with(lambda h: (advance(), h.neg()))


def fakes():
    return {id(thing): thing for thing in gc.get_objects() if type(thing) is FakeTensor}


def test_no_fake_tensor_outlives_planning():
    sys.modules["json"]._stash = []  # Python's own modules are not watched.
    earlier = fakes()  # The compiler keeps some of its own.
    try:
        plan_with(lambda h: sys.modules["json"].__dict__["_stash"].append(h.detach()))
        assert fakes().keys() <= earlier.keys()
        with pytest.raises(PlannerError, match="while it was being planned"):
            sys.modules["json"]._stash[0].sum()
    finally:
        del sys.modules["json"]._stash


@pytest.mark.parametrize("size", [None, 4])
def test_a_cache_keeps_what_it_had_and_gains_nothing(size):
    cached = functools.lru_cache(size)(lambda rows: torch.rand(rows, 1))
    earlier = cached(3)
    plan_with(lambda h: h * cached(len(h)))
    assert cached.cache_info().currsize == 1 and cached(3) is earlier
    assert [type(cached(rows)) for rows in range(380, 390)] == [torch.Tensor] * 10


def test_what_an_import_registers_stays(tmp_path, monkeypatch):
    (tmp_path / "late_plugin.py").write_text("import registry\nregistry.names['late'] = 1")
    registry = types.ModuleType("registry")
    registry.names = {}
    monkeypatch.setitem(sys.modules, "registry", registry)
    monkeypatch.syspath_prepend(tmp_path)
    plan_with(lambda h: (registry.names.update(step=1), __import__("late_plugin")))
    del sys.modules["late_plugin"]
    assert registry.names == {"late": 1}


def test_looking_for_state_runs_no_code_of_the_objects():
    class Lazy(dict):
        def fail(self, *args):
            raise AssertionError

        __getattribute__ = __getitem__ = __iter__ = __len__ = keys = values = items = fail

    assert plan_with(id, lambda layer: vars(layer).update(table=[Lazy(key=[])])).decisions


def test_planning_under_a_profiler_leaves_it_on():
    calls = []
    with cProfile.Profile():
        before = sys.getprofile()
        plan_with(lambda h: calls.append(1))
        assert sys.getprofile() is before and not calls


def test_another_thread_keeps_its_writes_beside_the_steps():
    state = types.SimpleNamespace(ours=0, theirs=0, log=collections.deque(), table={})
    made = queue.SimpleQueue()

    def work():
        state.theirs += 1
        state.log.append("theirs")
        state.table[state.theirs] = 1
        made.put(0)

    def effect(h):
        state.ours += 1
        state.log.append("ours")
        state.table["ours"] = 1
        ask()

    with meanwhile(work) as ask:
        plan_with(effect)
    count = made.qsize()
    assert (
        (state.ours, state.theirs, list(state.log)) == (0, count, ["theirs"] * count) != (0, 0, [])
    )
    assert list(state.table) == list(range(1, count + 1))


def test_items_go_back_to_a_queue_that_another_thread_fills():
    batches, made = queue.Queue(), iter(range(999))
    with meanwhile(lambda: batches.put(next(made))) as ask:
        plan_with(lambda h: (ask(), batches.get()))
    assert list(batches.queue) == list(range(next(made)))


def test_what_cannot_be_told_from_another_threads_write_is_refused():
    state, jobs = types.SimpleNamespace(count=0), queue.Queue()

    def count(*_):
        state.count += 1

    with meanwhile(count) as ask, pytest.raises(PlannerError, match="`count`, and another"):
        plan_with(lambda h: (count(), ask()))
    with meanwhile(lambda: jobs.get()) as ask, pytest.raises(PlannerError, match="hands a Tensor"):
        plan_with(lambda h: (jobs.put(h.detach()), ask()))


@pytest.mark.parametrize("stashes", [False, True])
def test_another_thread_sees_the_models_own_tensors(stashes):
    def stash(layer, h):
        layer.last = h
        return ask() and h

    def look():
        last = getattr(model[0], "last", None)
        grads = (p.grad for p in model.parameters())
        seen.put(any(type(t) is FakeTensor for t in (last, *grads)))
        seen.put(list(map(id, model.parameters())) != own)

    model, seen = network(stash if stashes else lambda layer, h: ask() and h), queue.SimpleQueue()
    own = list(map(id, model.parameters()))
    with meanwhile(look) as ask:
        plan = plan_for(model, "100%")
    assert seen.qsize() and not any(seen.get() for _ in range(seen.qsize()))
    assert any("real tensors" in note for note in plan.notes) == stashes
    assert not hasattr(model[0], "last")


def test_a_custom_function_and_torchscript_leave_no_gradient():
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h, weight: h * weight)
        backward = staticmethod(lambda ctx, gradient: (gradient, gradient.sum(0)))

    def setup(layer):
        layer.scripted = torch.jit.script(nn.Linear(80, 80))

    model = network(lambda m, h: m.scripted(Scale.apply(h, m.expand.bias)), setup)
    plan = plan_for(model, "100%")
    assert all(p.grad is None for p in model.parameters()) and not plan.notes
    assert plan.peak_breakdown["parameters"] == sum(p.nbytes for p in model.parameters())


def test_planning_keeps_the_casts_of_the_users_autocast_block():
    def train(wrap):
        model = network()
        loss_of = wrap(lambda x: mean_square(model(x)))
        with torch.autocast("cpu"):
            one_step(model, 0)
            return run(model, lambda model, n: loss_of(data(n, 384 << n)).backward())

    assert_same(train(within("80%", optimizer="sgd")), train(lambda function: function))
