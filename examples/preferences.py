"""Direct preference optimisation: two forwards of the policy, and two of its reference."""

import copy

import torch
from torch.nn import functional as F
from transformers import GPT2Config, GPT2LMHeadModel

import planner

policy = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=200))
reference = copy.deepcopy(policy).eval().requires_grad_(False)
optimizer = torch.optim.AdamW(policy.parameters())


def log_likelihood(model, tokens):
    logits = model(tokens, use_cache=False).logits[:, :-1].flatten(0, 1)
    losses = F.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")
    return -losses.view(len(tokens), -1).sum(1)


@planner.within("15MB", optimizer=optimizer)
def preference_loss(chosen, rejected):
    with torch.no_grad():
        before = log_likelihood(reference, chosen) - log_likelihood(reference, rejected)
    margin = log_likelihood(policy, chosen) - log_likelihood(policy, rejected) - before
    return -F.logsigmoid(0.1 * margin).mean(), {"accuracy": (margin > 0).float().mean()}


for _ in range(3):
    loss, metrics = preference_loss(*torch.randint(200, (2, 8, 96)))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(preference_loss.plan)
