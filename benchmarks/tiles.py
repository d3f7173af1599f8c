"""What tiles cost on the CPU, and what they do to training. `curve` downloads 350 MB.

python -m benchmarks.tiles time
python -m benchmarks.tiles curve
"""

import copy
import os
import sys
from functools import partial
from pydoc_data.topics import topics

os.environ.setdefault("KINETO_LOG_LEVEL", "6")

import matplotlib.pyplot as plt
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint
from trl.trainer.utils import add_fused_lm_head

from .meter import Job, seed, train
from .report import DOCS
from .timing import interleaved, percent, ratio

ROUNDS = 9
STEPS, ROWS, LENGTH = 100, 2, 96
LLAMA = hf.LlamaConfig(
    num_hidden_layers=2,
    hidden_size=384,
    intermediate_size=1344,
    num_attention_heads=6,
    num_key_value_heads=2,
    vocab_size=12000,
    use_cache=False,
)


def against(jobs):
    """The time of each, as a ratio to that of the first."""

    def step(job):
        job.loss_fn(job.forward()).backward()

    first, *others = interleaved([partial(step, job) for job in jobs], ROUNDS, warm_up=2)
    return [percent(ratio(own, first)) for own in others]


def one_layer():
    """Its input is a result, as in a model. A leaf's gradient would be computed by itself."""
    mlp = nn.Sequential(nn.Tanh(), hf.models.llama.modeling_llama.LlamaMLP(LLAMA))
    batch = torch.randn(8192, LLAMA.hidden_size, requires_grad=True)
    plain, again, tiled = (Job(copy.deepcopy(mlp), batch) for _ in range(3))
    again.model[1].forward = partial(checkpoint, again.model[1].forward, use_reentrant=False)
    tiled.plan("100%", exact=False, pin={"1:tiles": "checkpoint"}).apply(tiled.model)
    print("A tiled MLP against one that keeps all it saves:", *against([plain, tiled]))
    print("A tiled MLP against a checkpointed one:", *against([again, tiled]))


def whole_model():
    def build():
        seed(0)
        ids = torch.randint(LLAMA.vocab_size, (1, 4096))
        batch = {"input_ids": ids, "labels": ids}
        return Job(hf.LlamaForCausalLM(LLAMA), batch, lambda output: output.loss)

    theirs, ours = build(), build()
    theirs.model.activation_checkpointing_enable()
    add_fused_lm_head(theirs.model, outputs=("log_probs", "entropy", "is_top1"))
    theirs.batch["fused_lm_head"] = True
    peak = train(theirs).peak
    ours.plan(peak, exact=False).apply(ours.model)
    print(f"At {train(ours).peak / peak:.2f} of the peak of TRL's defaults, against their time:")
    print(*against([theirs, ours]))


def losses(is_tiled):
    name = "distilbert/distilgpt2"
    model = hf.AutoModelForCausalLM.from_pretrained(name, use_cache=False).train()
    text = hf.AutoTokenizer.from_pretrained(name)(" ".join(" ".join(topics.values()).split()))
    batches = torch.tensor(text.input_ids[: STEPS * ROWS * LENGTH]).view(STEPS, ROWS, LENGTH)
    job = Job(model, {"input_ids": batches[0], "labels": batches[0]}, lambda output: output.loss)
    if is_tiled:
        (plan := job.plan("100%", exact=False, pin={"*:*tiles": "checkpoint"})).apply(model)
        print(plan)
    optimizer, found = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
    seed(0)
    for ids in batches:
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return torch.tensor(found)


def curve():
    tiled, plain = losses(True), losses(False)
    print(f"The losses differ by at most {(plain - tiled).abs().max():.1e}.")
    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    axes.plot(plain, color="tab:orange", linewidth=4, alpha=0.5, label="without a plan")
    axes.plot(tiled, color="tab:blue", linewidth=1, label="in tiles")
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend(frameon=False)
    figure.savefig(DOCS / "tiled-loss.png", dpi=100)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in {"time": (one_layer, whole_model), "curve": (curve,)}[sys.argv[1]]:
        part()
