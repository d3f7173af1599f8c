"""A model file for the command line: `python -m planner examples/model.py --budget 60%`."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        hidden = nn.functional.gelu(self.up(self.norm(x)))
        return x + self.drop(self.down(hidden))


torch.manual_seed(0)
model = nn.Sequential(*(Block(64) for _ in range(8)), nn.Linear(64, 10))
sample_input = torch.randn(4096, 64)
target = torch.randint(10, (4096,))
loss_fn = nn.CrossEntropyLoss()
