"""Check the three promises on a GPU, and write the figures as JSON. Needs no download.

    python benchmarks/gpu_check.py [--device cpu] [--output gpu_check.json]

With `--device cpu` the same code runs at small sizes.
"""

import argparse
import gc
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from torch.utils.checkpoint import checkpoint

from planner import BudgetError, measure, optimize

PLANS = {"mixed": {}, "recompute only": {"offload": False}, "offload only": {"recompute": False}}


def llama(device):
    layers, width, vocabulary, batch = (16, 2048, 128256, (4, 2048))
    if device == "cpu":
        layers, width, vocabulary, batch = (4, 64, 256, (8, 128))
    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=max(2, width // 64),
        num_key_value_heads=max(1, width // 256),
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = hf.LlamaForCausalLM(config).to(torch.float32 if device == "cpu" else torch.bfloat16)
    ids = torch.randint(vocabulary, batch)
    return model, {"input_ids": ids, "labels": ids}, model.model.layers


def resnet50(device):
    small = {"embedding_size": 8, "hidden_sizes": [32, 32, 64, 64], "depths": [2, 2, 1, 1]}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(**(small if device == "cpu" else {})))
    rows, side = (16, 96) if device == "cpu" else (96, 224)
    batch = {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.arange(rows) % 2}
    return model, batch, [block for stage in model.resnet.encoder.stages for block in stage.layers]


def gradients(model, batch):
    torch.manual_seed(1)
    loss = model(**batch).loss
    loss.backward()
    found = [loss.detach().cpu(), *(parameter.grad.cpu() for parameter in model.parameters())]
    model.zero_grad()
    return found


def stock_save_on_cpu(forward, **batch):
    with torch.autograd.graph.save_on_cpu(pin_memory=torch.cuda.is_available()):
        return forward(**batch)


def check(build, device, folder):
    torch.manual_seed(0)
    with torch.device(device):
        model, batch, blocks = build(device)
    model.train()

    def row(name, **more):
        gc.collect()
        measured = measure(model, batch)
        figures = {"peak_bytes": measured.peak_bytes, "step_seconds": measured.step_seconds}
        return {"model": build.__name__, "setting": name, **figures, **more}

    expected, plain = gradients(model, batch), row("no plan")
    yield plain
    budget = int(0.75 * plain["peak_bytes"])
    for name, options in PLANS.items():
        options = options | ({"offload_dir": folder} if device == "cpu" else {})
        try:
            plan = optimize(model, batch, budget, **options)
        except BudgetError as error:
            plan = optimize(model, batch, error.min_budget_bytes, **options)
        plan.apply(model)
        exact = all(map(torch.equal, gradients(model, batch), expected))
        found = row(
            name,
            exact=exact,
            budget_bytes=plan.budget_bytes,
            predicted_peak_bytes=plan.predicted_peak_bytes,
            predicted_overhead=plan.predicted_overhead,
        )
        yield found | {"fits": found["peak_bytes"] <= plan.budget_bytes}
        plan.remove(model)

    model.forward = partial(stock_save_on_cpu, model.forward)
    yield row("stock save_on_cpu")
    del model.forward
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    yield row("every block checkpointed")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--output", default="gpu_check.json")
    arguments = parser.parse_args(argv)
    name = "cpu"
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("there is no GPU here. Use --device cpu to try the script itself")
        # Otherwise even two unplanned runs differ.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
        name = torch.cuda.get_device_name()
    results = {"device": name, "torch": torch.__version__, "rows": []}
    with tempfile.TemporaryDirectory() as folder:
        for build in (llama, resnet50):
            for row in check(build, arguments.device, folder):
                print(json.dumps(row), flush=True)
                results["rows"].append(row)
                Path(arguments.output).write_text(json.dumps(results, indent=1) + "\n")
    return int(not all(row.get("exact", True) and row.get("fits", True) for row in results["rows"]))


if __name__ == "__main__":
    sys.exit(main())
