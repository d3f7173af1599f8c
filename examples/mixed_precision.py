"""float16 autocast with a gradient scaler, clipping and Adafactor."""

import torch
from model import model, sample_input

from planner import optimize

device = "cuda" if torch.cuda.is_available() else "cpu"
model, batch = model.to(device), sample_input.to(device)
optimizer, scaler = torch.optim.Adafactor(model.parameters()), torch.amp.GradScaler(device)


def loss_fn(output):
    return output.float().square().mean()


with torch.autocast(device, torch.float16):  # Plan under the autocast that training uses.
    plan = optimize(model, batch, "60%", loss_fn=loss_fn, optimizer=optimizer)
plan.apply(model)
print(plan)

for _ in range(2):
    with torch.autocast(device, torch.float16):
        loss = loss_fn(model(batch))
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
