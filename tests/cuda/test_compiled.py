"""The programs that Inductor writes for CUDA. On the stand-in, their Triton kernels do nothing."""

import gc
import types
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from passes.compiled import step
from planner import PlannerError
from tests.cuda.rig import IS_STAND_IN, autocast, decoder, in_a_fresh_process, peak_of


def without_triton():
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile

    stack, idle = ExitStack(), types.SimpleNamespace(run=lambda *args, **kwargs: None)
    if IS_STAND_IN:
        stack.enter_context(mock.patch.object(AsyncCompile, "triton", lambda *_, **__: idle))
        stack.enter_context(mock.patch("torch.utils._triton.triton_hash_with_backend", str))
        timed = {"shape_padding": False, "fx_graph_cache": False, "compile_threads": 1}
        stack.enter_context(config.patch(timed))
    return stack


def compiled_decoder(**options):
    job = decoder(vocabulary=512)
    for block in job.model.model.layers:
        block.compile(**options)
    return job


def fits():
    job = compiled_decoder(fullgraph=True)
    with without_triton():
        peak_of(job, torch.bfloat16)
        plain = peak_of(job, torch.bfloat16)
        for options in {"offload": False}, {"recompute": False}:
            with autocast(torch.bfloat16):
                plan = job.plan(int(0.8 * plain), **options)
            plan.apply(job.model)
            peak = peak_of(job, torch.bfloat16)
            assert 0.9 * plan.budget_bytes <= peak <= plan.budget_bytes, f"{peak} of\n{plan}"
            plan.remove(job.model)
            gc.collect()
    launches = (each for program in step._PROGRAMS.values() for each in program.statements)
    assert any(getattr(each, "callee", "").startswith("triton_") for each in launches)


def test_triton_launches_are_replayed_and_their_results_offloaded():
    in_a_fresh_process(fits)


def refuses():
    with without_triton(), pytest.raises(PlannerError, match="max-autotune-no-cudagraphs"):
        compiled_decoder(mode="reduce-overhead").plan("80%")


def test_cuda_graphs_are_refused_with_a_way_out():
    in_a_fresh_process(refuses)
