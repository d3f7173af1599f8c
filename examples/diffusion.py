"""A latent diffusion step. The frozen autoencoder is in the budget too."""

import torch
from torch import nn
from torch.nn import functional as F

import planner


def block(inputs, outputs, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.SiLU()
    )


vae = nn.Sequential(block(3, 16, 2), nn.Conv2d(16, 8, 3, 2, 1)).requires_grad_(False)
denoiser = nn.Sequential(block(5, 32), *(block(32, 32) for _ in range(7)), nn.Conv2d(32, 4, 1))
optimizer = torch.optim.AdamW(denoiser.parameters())


@planner.within("60%", optimizer=optimizer)
def diffusion_loss(pixels):
    mean, log_variance = vae(pixels).chunk(2, dim=1)
    latents = mean + (log_variance / 2).exp() * torch.randn_like(mean)
    noise, level = torch.randn_like(latents), torch.rand(len(latents), 1, 1, 1)
    noisy = (1 - level).sqrt() * latents + level.sqrt() * noise
    return F.mse_loss(denoiser(torch.cat([noisy, level.expand_as(noisy[:, :1])], 1)), noise)


for _ in range(3):
    diffusion_loss(torch.randn(16, 3, 64, 64)).backward()
    optimizer.step()
    optimizer.zero_grad()
print(diffusion_loss.plan)
