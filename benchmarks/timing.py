"""Time steps side by side, so that the machine's drift cancels."""

import math
import multiprocessing
import os
import statistics
import time

WARM_UP = 5
CONFIDENCE = 0.9


def interleaved(steps, rounds, clock=time.process_time, warm_up=WARM_UP):
    """For each step, its seconds in each round."""
    seconds = [[] for _ in steps]
    for _ in range(warm_up + rounds):
        for step, own in zip(steps, seconds, strict=True):
            start = clock()
            step()
            own.append(clock() - start)
    return [own[warm_up:] for own in seconds]


def time_sliced(steps, rounds):
    """Like `interleaved`, for warm steps that outlast the machine's bursts of noise.

    Each runs in a process of its own, all on one core, where they take turns every few
    milliseconds. So a burst slows them alike, and each is charged only its own processor time.
    """
    context = multiprocessing.get_context("fork")
    core, start = max(os.sched_getaffinity(0)), context.Barrier(len(steps), timeout=300)
    seconds = [context.Array("d", rounds) for _ in steps]

    def run(step, own):
        os.sched_setaffinity(0, {core})
        step()  # The first one copies the parent's pages.
        for index in range(rounds):
            start.wait()
            began = time.process_time()
            step()
            own[index] = time.process_time() - began

    workers = [context.Process(target=run, args=each) for each in zip(steps, seconds, strict=True)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    if any(worker.exitcode for worker in workers):
        raise RuntimeError("A step failed while it was timed. Its traceback is above.")
    return [list(own) for own in seconds]


def ratio(seconds, others):
    """The median of the ratios within each round, between the ends of its sign-test interval."""
    ratios = sorted(mine / theirs for mine, theirs in zip(seconds, others, strict=True))
    count = len(ratios)

    def coverage(cut):
        return 1 - 2 * sum(math.comb(count, below) for below in range(cut + 1)) / 2**count

    cut = max((cut for cut in range(count // 2) if coverage(cut) >= CONFIDENCE), default=0)
    return [round(each, 4) for each in (ratios[cut], statistics.median(ratios), ratios[~cut])]


def percent(interval):
    low, middle, high = (100 * (each - 1) for each in interval)
    return f"{middle:+.0f}% ({low:+.0f} to {high:+.0f})"
