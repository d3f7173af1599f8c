"""Other threads and processes beside a plan."""

import multiprocessing
import random
import threading
from contextlib import contextmanager
from random import random as imported_draw

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from planner import PlannerError
from tests.meter import Job, assert_same, seed, state_of, train
from tests.models import mlp


@contextmanager
def another_thread():
    """Yields a function that makes the thread draw from each global generator, and waits."""
    asked, done, draws = threading.Semaphore(0), threading.Semaphore(0), []

    def work():
        while asked.acquire() and draws[-1:] != [None]:
            draws.extend([random.random(), np.random.rand(), torch.rand(()).item()])
            done.release()

    def draw():
        asked.release()
        done.acquire()
        return list(draws)

    (thread := threading.Thread(target=work)).start()
    try:
        yield draw
    finally:
        draws.append(None)
        asked.release()
        thread.join()


class Noisy(nn.Linear):
    def __init__(self, noise):
        super().__init__(32, 32)
        self.noise = noise

    def forward(self, x):
        return (super().forward(x) + self.noise(x)).sin().sin()


class Listener:
    def hear(self, *_):
        random.random()


def noisy(noise):
    seed(0)
    return Job(nn.Sequential(Noisy(noise), Noisy(noise)), torch.randn(512, 32))


def test_planning_rewinds_nothing_that_another_thread_drew():
    with another_thread() as draw:
        noisy(lambda x: torch.rand(32) * random.random() * bool(draw())).plan("min")
        for _ in range(6):
            draws = draw()
    assert len(set(draws)) == len(draws)


def test_planning_beside_an_idle_thread_leaves_the_generators_as_they_were():
    def noise(x):
        ones = torch.ones(32)
        return (
            torch.rand(32)
            * imported_draw()
            * np.random.rand()
            * torch.native_dropout(ones, 0.5, True)[0]
        )

    for job in (noisy(noise), noisy(lambda x: torch.manual_seed(5) and torch.rand(32))):
        job.batch.requires_grad_()
        job.model.register_forward_hook(Listener().hear)
        before = state_of(job.model)
        with another_thread():
            job.plan("min")
        assert_same(state_of(job.model), before)


def test_a_replay_draws_from_a_generator_of_its_own():
    class DrawsInReplays(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            draw()
            return op(*args, **(kwargs or {}))

    job, plain = (noisy(lambda x: torch.randn(x.shape).abs() * x) for _ in range(2))
    job.plan("1GB", pin={"*": "checkpoint"}).apply(job.model)
    with another_thread() as draw:
        for each in (job, plain):
            seed(1)
            loss = each.loss_fn(each.forward())
            with DrawsInReplays():
                loss.backward()
    assert_same(*([p.grad for p in each.model.parameters()] for each in (job, plain)))


@pytest.mark.parametrize(
    "noise",
    [lambda x: torch.rand_like(x) * x, lambda x: torch.native_dropout(x, 0.001, True)[0] * x],
    ids=["takes a generator", "takes none"],
)
def test_a_draw_that_gets_in_the_way_is_named(noise, monkeypatch):
    from passes.runtime.random_ops import RandomOp

    def then_a_draw(self, *args):
        before(self, *args)
        draw()

    job, before = noisy(noise), RandomOp.__init__
    job.plan("1GB", pin={"*": "checkpoint"}).apply(job.model)
    monkeypatch.setattr(RandomOp, "__init__", then_a_draw)
    with another_thread() as draw, pytest.raises(PlannerError, match="Another thread drew"):
        job.loss_fn(job.forward()).backward()


def test_forked_workers_do_not_share_an_offload_file(tmp_path):
    def child(go):
        go.wait()
        F.mse_loss(job.model(job.batch + 1), job.batch).backward()

    job, plain, fork = mlp(), mlp(), multiprocessing.get_context("fork")
    job.plan("70%", recompute=False, offload_dir=tmp_path).apply(job.model)
    for each in (job, plain):
        train(each)
        (process := fork.Process(target=child, args=[go := fork.Event()])).start()
        loss = each.loss_fn(each.forward())
        go.set()
        process.join()
        loss.backward()
        assert process.exitcode == 0
    assert_same(*([p.grad for p in each.model.parameters()] for each in (job, plain)))
