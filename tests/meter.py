"""An ordinary training loop under the allocator's own count. It uses nothing of the planner."""

import gc
import random
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from planner import optimize

_MARK = 987_653


def mean_square(output):
    return output.float().square().mean()


@dataclass
class Job:
    model: torch.nn.Module
    batch: object
    loss_fn: object = mean_square

    def forward(self):
        if isinstance(self.batch, Mapping):
            return self.model(**self.batch)
        return self.model(*self.batch) if isinstance(self.batch, tuple) else self.model(self.batch)

    def plan(self, budget, **options):
        return optimize(self.model, self.batch, budget, loss_fn=self.loss_fn, **options)

    def resident_bytes(self):
        batch = self.batch.values() if isinstance(self.batch, Mapping) else self.batch
        inputs = [batch] if isinstance(batch, torch.Tensor) else list(batch)
        tensors = [*self.model.parameters(), *self.model.buffers(), *inputs]
        storages = {local(t).untyped_storage() for t in tensors if isinstance(t, torch.Tensor)}
        # With this setting DDP keeps its first buckets. Otherwise it makes new ones in the loop.
        keeps_buckets = getattr(self.model, "find_unused_parameters", False)
        buckets = sum(p.nbytes for p in self.model.parameters()) if keeps_buckets else 0
        return buckets + sum(storage.nbytes() for storage in storages)


@dataclass
class Run:
    peak: int
    results: dict = field(repr=False)


def local(tensor):
    """This rank's shard, if it is sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def allocator_levels(work):
    """The bytes allocated after each event. Memory that needs the cycle collector counts."""
    gc.disable()
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            torch.autograd._enable_record_function(False)  # Only the allocator's events are read.
            work()
    finally:
        torch.autograd._enable_record_function(True)
        gc.enable()
    waiting, events = list(profiler.profiler.kineto_results.experimental_event_tree()), []
    for event in waiting:
        waiting += event.children
        if event.name == "[memory]":
            events.append((event.start_time_ns, event.extra_fields))
    live, changes = {}, []
    for _, block in sorted(events, key=lambda event: event[0]):
        # The profiler may report the end of an older block, at a size left from an earlier run.
        # It misses what other threads free, until that address is handed out again.
        changes.append(max(0, block.alloc_size) - live.pop(block.ptr, 0))
        live[block.ptr] = max(0, block.alloc_size)
    return list(accumulate(changes, initial=0))


def allocator_peak(work):
    return max(allocator_levels(work))


def peaks_of_steps(loop):
    """`loop` is a generator that yields after each step. Planning counts in its step."""

    def work():
        for _ in loop:
            torch.empty(_MARK, dtype=torch.uint8)

    peaks = [0]
    for before, level in pairwise(allocator_levels(work)):
        if level - before == _MARK:
            peaks.append(0)
        else:
            peaks[-1] = max(peaks[-1], level)
    return peaks[:-1]


def train(job, make_optimizer=torch.optim.AdamW, steps=2, micro_batches=1, autocast=None):
    losses = []

    def loop():
        seed(1)
        trainable = [p for p in job.model.parameters() if p.requires_grad]
        optimizer = make_optimizer(trainable)
        for _ in range(steps):
            for _ in range(micro_batches):
                with torch.autocast("cpu", autocast) if autocast else nullcontext():
                    output = job.forward()
                    loss = job.loss_fn(output)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

    peak = job.resident_bytes() + allocator_peak(loop)
    return Run(peak, {"losses": losses, **state_of(job.model)})


def state_of(model):
    return {
        "state": {name: local(value).clone() for name, value in model.state_dict().items()},
        "grads": [None if p.grad is None else local(p.grad).clone() for p in model.parameters()],
        "torch": torch.get_rng_state(),
        "python": random.getstate()[1],
        "numpy": np.random.get_state()[1].tolist(),
    }


def assert_same(actual, expected, where="result"):
    """Bit for bit, so that a NaN equals itself and zeros keep their signs."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        bits = (
            t.detach().to_dense().flatten().clone().view(torch.uint8) for t in (actual, expected)
        )
        assert torch.equal(*bits), where
    elif isinstance(expected, Mapping):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert repr(actual) == repr(expected), where


def assert_holds(plan, run, plain):
    """The first two promises, and the accuracy of the prediction."""
    assert_same(run.results, plain.results)
    assert run.peak <= plan.predicted_peak_bytes <= plan.budget_bytes
    assert plan.predicted_peak_bytes <= 1.03 * run.peak


def states_in(plan):
    kinds = (":weights", ":gradients", ":optimizer_state")
    return [decision for decision in plan.decisions if decision.node.endswith(kinds)]
