"""Train under the CPU allocator's own count, with nothing of the planner's."""

import gc
import random
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import torch
from torch.profiler import profile
from torch.utils._pytree import tree_leaves

from planner import optimize


def mean_square(output):
    return output.float().square().mean()


def seed(number):
    for seeder in (torch.manual_seed, random.seed, np.random.seed):
        seeder(number)


class Job:
    def __init__(self, model, batch, loss_fn=mean_square):
        self.model, self.batch, self.loss_fn = model, batch, loss_fn

    def forward(self):
        if isinstance(self.batch, dict):
            return self.model(**self.batch)
        return self.model(*(self.batch if isinstance(self.batch, tuple) else [self.batch]))

    def plan(self, budget, **options):
        return optimize(self.model, self.batch, budget, loss_fn=self.loss_fn, **options)

    def resident_bytes(self):
        things = tree_leaves([*self.model.parameters(), *self.model.buffers(), self.batch])
        return sum(s.nbytes() for s in {t.untyped_storage() for t in things if torch.is_tensor(t)})


def allocator_peak(work):
    gc.disable()
    try:
        with profile(profile_memory=True) as profiler:
            work()
    finally:
        gc.enable()
    waiting, events = list(profiler.profiler.kineto_results.experimental_event_tree()), []
    for event in waiting:
        waiting += event.children
        if event.name == "[memory]":
            events.append((event.start_time_ns, event.extra_fields))
    live, changes = {}, []
    for _, block in sorted(events, key=lambda event: event[0]):
        # The profiler may report the end of an older block, at a size left from an earlier run.
        changes.append(max(0, block.alloc_size) - live.pop(block.ptr, 0) * (block.alloc_size < 0))
        live[block.ptr] = max(0, block.alloc_size)
    return max(accumulate(changes, initial=0))


def train(job, steps=2):
    """The peak, and as `bits` the losses, the model's state and the generator."""
    results = []

    def loop():
        seed(1)
        optimizer = torch.optim.AdamW(p for p in job.model.parameters() if p.requires_grad)
        for _ in range(steps):
            output = job.forward()
            loss = job.loss_fn(output)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            results.append(loss.item().hex())

    peak = job.resident_bytes() + allocator_peak(loop)
    state = [*job.model.state_dict().values(), torch.get_rng_state()]
    bits = [tensor.flatten().clone().view(torch.uint8).numpy().tobytes() for tensor in state]
    return SimpleNamespace(peak=peak, bits=results + bits)
