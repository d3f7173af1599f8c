"""DDP or FSDP2: wrap first, then plan and apply on every rank.

torchrun --standalone --nproc-per-node 2 examples/distributed.py ddp
torchrun --standalone --nproc-per-node 2 examples/distributed.py fsdp
"""

import os
import sys

import torch
import torch.distributed as dist
from model import model, sample_input
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from planner import optimize

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model, sample_input = model.cuda(), sample_input.cuda()
dist.init_process_group("nccl" if sample_input.is_cuda else "gloo")

if "fsdp" in sys.argv:
    for block in model:
        fully_shard(block)
    fully_shard(model)
else:
    model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())

plan = optimize(model, sample_input, "60%", loss_fn=torch.mean, optimizer=optimizer)
plan.apply(model)
for _ in range(2):
    model(torch.randn_like(sample_input)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()

if dist.get_rank() == 0:
    print(plan)
dist.destroy_process_group()
