"""What each command does. Each returns the exit status."""

from __future__ import annotations

from argparse import Namespace

import torch

from passes.workload import describe_step

from . import calibration
from .hardware import save_hardware
from .model_file import load_model_file
from .planning import optimize
from .progress import ProgressLine


def plan(arguments: Namespace) -> int:
    step = load_model_file(arguments.model)
    if arguments.optimizer:
        step["optimizer"] = arguments.optimizer
    found = optimize(
        **step,
        budget=arguments.budget,
        grad_accumulation=arguments.grad_accumulation,
        hardware=arguments.hardware,
        offload=not arguments.no_offload,
        recompute=not arguments.no_recompute,
        offload_dir=arguments.offload_dir,
        host_budget=arguments.host_budget,
        time_limit=arguments.time_limit,
    )
    print(found)
    if arguments.output:
        found.save(arguments.output)
    return 0


def calibrate(arguments: Namespace) -> int:
    workload, device = None, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if arguments.model:
        step = load_model_file(arguments.model)
        step.pop("optimizer", None)
        workload = describe_step(**step)
        device = workload.device
    with ProgressLine() as progress:
        hardware = calibration.calibrate(device, workload, arguments.offload_dir, progress)
    save_hardware(hardware, arguments.output)
    print(f"Wrote {arguments.output}. Plan with --hardware {arguments.output}.")
    return 0
