"""A training loop under CUDA's allocator, and processes with a context of their own."""

import ctypes
import gc
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import nn

from passes.devices import device_at
from passes.torch_compat.tensors import CAN_SWAP_MEMORY
from planner import PlanWarning
from planner.hardware import load_hardware, presets
from tests.meter import Job

IS_STAND_IN = "stand-in" in os.environ.get("LD_PRELOAD", "")
stand_in_only = pytest.mark.skipif(not IS_STAND_IN, reason="uses the stand-in's counters or cards")
gpu_only = pytest.mark.skipif(IS_STAND_IN, reason="the stand-in computes no values")
needs_states = pytest.mark.skipif(not CAN_SWAP_MEMORY, reason="this torch cannot move a storage")

_FRESH = multiprocessing.get_context("forkserver")
_FRESH.set_forkserver_preload(["planner.api", "torch._dynamo", "tests.cuda.rig"])


def counter(name):
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), f"dry_{name}").value


def in_a_fresh_process(work, *args):
    """For what changes the allocator for good, or needs a card that nothing has used."""
    with ProcessPoolExecutor(1, _FRESH) as pool:
        return pool.submit(_strictly, work, *args).result()


def _strictly(work, *args):
    warnings.simplefilter("error", PlanWarning)
    return work(*args)


def autocast(dtype, device="cuda"):
    return torch.autocast(device, dtype or torch.bfloat16, enabled=dtype is not None)


def peak_of(job, dtype=None, batches=None, optimizer=None):
    """Over three updates with clipping, or one for each of `batches`."""
    optimizer = optimizer or torch.optim.AdamW(job.model.parameters())
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    for batch in batches or [job.batch] * 3:
        job.batch = batch
        with autocast(dtype):
            output = job.forward()
            loss = job.loss_fn(output)
        loss.backward()
        nn.utils.clip_grad_norm_(job.model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


def assert_fits(plan, job, dtype=None):
    plan.apply(job.model)
    peak = peak_of(job, dtype)
    assert peak <= plan.predicted_peak_bytes <= plan.budget_bytes
    # Plans leave room for cuBLAS's workspaces throughout. From 2.16 torch frees them after a call.
    spare = device_at("cuda").card()["workspace_bytes"] if torch.__version__ >= "2.16" else 0
    assert plan.predicted_peak_bytes - spare <= 1.05 * peak


def encoder(device="cuda", width=256, dropout=0.1, rows=32):
    with torch.device(device):
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, batch_first=True)
        model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        return Job(model, torch.randn(rows, 512, width))


def convnet(device="cuda"):
    def level():
        return nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.SiLU(),
            nn.MaxPool2d(2),
        )

    with torch.device(device):
        return Job(nn.Sequential(level(), level(), level()), torch.randn(24, 32, 96, 96))


def decoder(device="cuda", rows=4, length=1000, vocabulary=50257):
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=4,
        hidden_size=768,
        intermediate_size=2304,
        num_attention_heads=12,
        num_key_value_heads=4,
        vocab_size=vocabulary,
        use_cache=False,
    )
    with torch.device(device):
        model = transformers.LlamaForCausalLM(config)
    ids = torch.zeros(rows, length, dtype=torch.long, device="cpu" if device == "meta" else device)
    return Job(model, {"input_ids": ids, "labels": ids}, lambda output: output.loss)


def card_preset():
    """The preset for the card at hand, to plan for it as a laptop would."""
    name = torch.cuda.get_device_name()
    found = [p for p in presets() if name in load_hardware(p, device_at("cpu")).cards]
    return found[0] if found else pytest.skip(f"there is no preset for the {name}")
