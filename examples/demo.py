"""Plan a GPT-2 for half of its memory, then train it with and without the plan."""

import sys

import torch
import transformers

from planner import measure, optimize


def build():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=6, n_embd=192, n_head=6, vocab_size=1000, bos_token_id=0, eos_token_id=0
    )
    tokens = torch.randint(config.vocab_size, (8, 128))
    batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return transformers.GPT2LMHeadModel(config).train(), batch


def train(model, batch):
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(model.state_dict().values())


def main():
    transformers.logging.set_verbosity_error()
    (plain, batch), (planned, _) = build(), build()
    plan = optimize(planned, batch, budget="50%")
    plan.apply(planned)
    print(plan, end="\n\n")

    print(f"{'':<14}{'budget':>10}{'predicted':>12}{'measured':>12}{'step':>10}")
    before, after = measure(plain, batch), measure(planned, batch)
    for name, budget, predicted, real in (
        ("without plan", "", plan.baseline_peak_bytes, before),
        ("with plan", f"{plan.budget_bytes / 1e6:.1f} MB", plan.predicted_peak_bytes, after),
    ):
        peaks = f"{predicted / 1e6:9.1f} MB{real.peak_bytes / 1e6:9.1f} MB"
        print(f"{name:<14}{budget:>10}{peaks}{real.step_seconds:8.2f} s")

    equal = all(map(torch.equal, train(plain, batch), train(planned, batch)))
    print(f"\nWeights after three steps are {'equal, bit for bit' if equal else 'DIFFERENT'}.")
    return 0 if equal and after.peak_bytes <= plan.budget_bytes else 1


if __name__ == "__main__":
    sys.exit(main())
