"""Check the three promises on a GPU, with no download. It prints a table, and writes JSON.

    python benchmarks/gpu_check.py [--device cpu] [--output gpu_check.json] [PART ...]

Each part runs in a process of its own, so a crash or a hang costs only that part. With
`--device cpu` the same code runs at small sizes. A driver that computes nothing is noticed, and
then no value and no time is reported.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from passes.devices.host_memory import why_no_host_memory
from planner import BudgetError, PlannerError, measure, optimize

PART_SECONDS = 150
PLANS = {"mixed": {}, "recompute only": {"offload": False}, "offload only": {"recompute": False}}
COLUMNS = {
    "part": str,
    "setting": str,
    "peak_bytes": lambda n: f"{n / 1e9:.3f} GB",
    "budget_bytes": lambda n: f"{n / 1e9:.3f} GB",
    "fits": str,
    "exact": str,
    "step_seconds": lambda s: f"{1e3 * s:.1f} ms",
    "extra_time": "{:+.1%}".format,
    "predicted_extra_time": "{:+.1%}".format,
    "hidden": "{:.0%}".format,
    "remark": str,
    "error": str,
}


# Models


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before, self.between = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 6 * width, False), nn.Linear(3 * width, width, False)

    def forward(self, x):
        heads = self.qkv(self.before(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), 0.1)
        gate, value = self.up(self.between(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class Decoder(nn.Module):
    def __init__(self, layers, width, vocabulary, class_weights=None):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.loss = nn.CrossEntropyLoss(class_weights)

    def forward(self, ids):
        logits = self.head(self.blocks(self.embed(ids)))
        return self.loss(logits.flatten(0, 1).float(), ids.flatten())


class Residual(nn.Sequential):
    def __init__(self, width, convolution):
        first, second = (convolution(width, width, 3, padding=1, bias=False) for _ in range(2))
        super().__init__(first, nn.BatchNorm2d(width), nn.ReLU(), second, nn.BatchNorm2d(width))

    def forward(self, x):
        return (x + super().forward(x)).relu()


class ConvNet(nn.Module):
    def __init__(self, width, convolution):
        super().__init__()
        self.blocks = nn.Sequential(*(Residual(width, convolution) for _ in range(6)))

    def forward(self, images):
        return self.blocks(images).mean((2, 3)).square().mean()


class Asserting(nn.Linear):
    """Each of these ops asserts on the device when it is given zeros."""

    def forward(self, x):
        h = super().forward(x).tanh()
        torch._assert_async(h.isfinite().all())
        drawn = torch.multinomial(h.detach().softmax(1), 2, replacement=True)
        twice = torch.full((len(h),), 2, device=x.device)
        return h.gather(1, drawn).repeat_interleave(twice, 0, output_size=2 * len(h)).mean()


# Measuring


class Bench:
    def __init__(self, device, folder):
        self.device, self.is_small = torch.device(device), device == "cpu"
        self.options = {"time_limit": 3} | ({"offload_dir": folder} if self.is_small else {})
        self.computes = torch.ones(3, device=device).sum().item() == 3

    def decoder(self, layers=8, vocabulary=8192, rows=4, is_weighted=False):
        width, length = (64, 96) if self.is_small else (1536, 2048)
        vocabulary = vocabulary // 16 if self.is_small else vocabulary
        with self.device:
            weights = torch.rand(vocabulary) if is_weighted else None
            model = Decoder(layers // 2 if self.is_small else layers, width, vocabulary)
            model.to(torch.float32 if self.is_small else torch.bfloat16).loss.weight = weights
            return model, torch.randint(vocabulary, (rows, length))

    def convnet(self, convolution=nn.Conv2d):
        rows, width, side = (4, 8, 32) if self.is_small else (64, 128, 56)
        with self.device:
            return ConvNet(width, convolution), torch.randn(rows, width, side, side)

    def results(self, model, batch):
        torch.manual_seed(1)
        loss = model(batch)
        loss.backward()
        found = [loss.detach().cpu(), *(parameter.grad.cpu() for parameter in model.parameters())]
        model.zero_grad()
        return found

    def measured(self, setting, model, batch, plain=None):
        gc.collect()
        found = measure(model, batch)
        row = {"setting": setting, "peak_bytes": found.peak_bytes}
        if self.computes:
            row["step_seconds"] = found.step_seconds
        if self.computes and plain:
            row["extra_time"] = found.step_seconds / plain["step_seconds"] - 1
        return row

    def planned(self, setting, model, batch, budget, plain=None, **options):
        try:
            plan = optimize(model, batch, budget, **self.options, **options)
        except BudgetError as error:
            setting += " (refused, so at its least)"
            plan = optimize(model, batch, error.min_budget_bytes, **self.options, **options)
        runs = [self.results(model, batch) for _ in range(2 if self.computes else 0)]
        plan.apply(model)
        row = self.measured(setting, model, batch, plain) | {"budget_bytes": plan.budget_bytes}
        row["fits"] = row["peak_bytes"] <= plan.budget_bytes
        if self.computes:
            repeats = list(map(torch.equal, *runs))
            # Where torch's own kernels vary from run to run, only the loss can be compared.
            pairs = list(zip(self.results(model, batch), runs[0], strict=True))
            row["exact"] = all(torch.equal(*pair) for pair in pairs[: None if all(repeats) else 1])
            row["remark"] = "" if all(repeats) else "loss only: unplanned gradients vary"
            row["predicted_extra_time"] = plan.predicted_overhead
        offloaded = sum(d.size_bytes for d in plan.decisions if d.action == "offload")
        if "extra_time" in row and options.get("recompute") is False and offloaded:
            extra = row["step_seconds"] - plain["step_seconds"]
            row["hidden"] = 1 - extra / (offloaded * self.round_trip_seconds_per_byte())
        plan.remove(model)
        return row

    def round_trip_seconds_per_byte(self):
        there = torch.ones(1 << 26, dtype=torch.uint8, device=self.device)
        here = torch.ones(1 << 26, dtype=torch.uint8, pin_memory=not self.is_small)
        start = time.perf_counter()
        for _ in range(4):
            there.copy_(here.copy_(there))
        return (time.perf_counter() - start) / (4 * there.nbytes)


def deterministically():
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)


# The parts


def promises(build, is_deterministic, bench):
    if is_deterministic:
        deterministically()
    model, batch = build(bench)
    yield (plain := bench.measured("no plan", model, batch))
    for name, options in PLANS.items():
        yield bench.planned(name, model, batch, "70%", plain, **options)
    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    yield (theirs := bench.measured("every block checkpointed", model, batch, plain))
    for block in model.blocks:
        del block.forward
    yield bench.planned("at that peak", model, batch, theirs["peak_bytes"], plain)
    yield bench.planned("5% above it", model, batch, 1.05 * theirs["peak_bytes"], plain)


def sliced_losses(bench):
    """A row's sum depends on its address, and class weights are summed with a fused multiply."""
    deterministically()
    for name, is_weighted in (("odd vocabulary", False), ("class weights", True)):
        model, batch = bench.decoder(2, 50257, 1, is_weighted)
        yield bench.planned(name, model, batch, "min", offload=False)


def cudnn_algorithms(bench):
    """Its choices are cached for each thread, and transposed convolutions vary by default."""
    yield bench.planned("transposed", *bench.convnet(nn.ConvTranspose2d), "min", offload=False)
    torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
    model, batch = bench.convnet()
    measure(model, batch)  # No budget counts cuDNN's trials.
    yield bench.planned("cudnn.benchmark", model, batch, "min", offload=False)


def device_asserts(bench):
    """Probing these on zeros would end the CUDA context."""
    deterministically()
    with bench.device:
        model, batch = Asserting(256, 256), torch.randn(8192, 256)
    yield bench.planned("planning survives", model, batch, "100%")


def tf32(bench):
    """The predicted cost of replayed convolutions must follow this setting, as the real does."""
    for precision in ("tf32", "ieee"):
        torch.backends.cudnn.conv.fp32_precision = precision
        model, batch = bench.convnet()
        plain = bench.measured("no plan", model, batch)
        yield bench.planned(precision, model, batch, "40%", plain, offload=False)


def full_fine_tune(bench):
    """Weights, gradients and AdamW's state leave the device, with clipping and accumulation."""
    if why := why_no_host_memory():
        yield {"remark": f"skipped: {why}"}
        return
    deterministically()

    def trained(budget):
        torch.manual_seed(0)
        model, batch = bench.decoder(layers=12, rows=1)
        optimizer, row = torch.optim.AdamW(model.parameters()), {"setting": "no plan"}
        step = {"optimizer": optimizer, "grad_accumulation": True}
        if budget:
            plan = optimize(model, batch, budget, offload_states=True, **step, **bench.options)
            plan.apply(model)
            row = {"setting": f"states at {budget}", "budget_bytes": plan.budget_bytes}
        for _ in range(3):
            for _ in range(2):
                model(batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        weights = [parameter.detach().cpu() for parameter in model.parameters()]
        optimizer.state.clear()
        found = measure(model, batch, **step)
        row |= {"step_seconds": found.step_seconds} if bench.computes else {}
        return row | {"peak_bytes": found.peak_bytes}, weights

    plain, expected = trained(None)
    yield plain
    row, weights = trained("35%")
    if bench.computes:
        row["exact"] = all(map(torch.equal, weights, expected))
        row["extra_time"] = row["step_seconds"] / plain["step_seconds"] - 1
    yield row | {"fits": row["peak_bytes"] <= row["budget_bytes"]}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(256, 256, 2, dropout=0.3), nn.Linear(256, 256)

    def forward(self, x):
        return F.dropout(self.head(self.rnn(x)[0])).sin().sin().mean()


class Forked(nn.Linear):
    def forward(self, x):
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            other = super().forward(x).sin()
        own = super().forward(x).cos().sin().sin()
        main.wait_stream(self.side)
        other.record_stream(main)
        return (own * other).mean()


def second_stream(bench):
    deterministically()
    model, batch = Forked(2048, 2048, device="cuda"), torch.randn(8192, 2048, device="cuda")
    model.side = torch.cuda.Stream()
    yield bench.planned("a second stream", model, batch, "min", offload=False)


def left_open(bench):
    """What torch's and CUDA's source leaves open, and no stand-in can show."""
    deterministically()

    def trained(pin):
        torch.manual_seed(0)
        model, batch, losses = Recurrent().cuda(), torch.randn(64, 64, 256, device="cuda"), []
        for step in range(4):
            if pin and step == 1:
                optimize(model, batch, "10GB", pin=pin, grad_accumulation=True).apply(model)
            (loss := model(batch)).backward()
            losses.append(loss.item())
        return losses

    def is_refused(work, words):
        try:
            work()
        except PlannerError as error:
            return words in str(error)
        return False

    if bench.computes:
        yield {"setting": "cuDNN's dropout", "exact": trained({"*": "checkpoint"}) == trained(None)}

    if why := why_no_host_memory():
        yield {"setting": "mapped memory", "remark": f"skipped: {why}"}
        return
    model, batch = bench.decoder(layers=2, rows=1)
    weights = [parameter.detach().cpu() for parameter in model.parameters()]
    pin = {"*": "checkpoint", "*:weights": "offload"}
    optimize(model, batch, "100%", offload_states=True, pin=pin, **bench.options).apply(model)
    if not bench.computes:
        return
    copies = (parameter.detach().cpu() for parameter in model.parameters())
    yield {"setting": "copies of mapped memory", "exact": all(map(torch.equal, copies, weights))}

    loss = model(batch)
    for parameter in model.parameters():
        parameter.data.view(-1)[0] += 1
    yield {"setting": "a write through .data", "exact": is_refused(loss.backward, ".data")}

    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        is_named = is_refused(partial(model, batch), "CUDA graph")
    yield {"setting": "capture is refused", "exact": is_named}


def compiled(bench):
    """Triton kernels are replayed after they have tuned themselves, and draw their masks again."""
    if not bench.computes:
        return
    deterministically()
    model, batch = bench.decoder(layers=4)
    for block in model.blocks:
        block.compile(fullgraph=True)
    bench.results(model, batch)
    yield (plain := bench.measured("no plan", model, batch))
    for name, options in PLANS.items():
        yield bench.planned(name, model, batch, "80%", plain, **options)


def auto(bench):
    """More rows than fit unplanned, of varying length, beside something else on the card."""
    total = torch.cuda.get_device_properties(0).total_memory
    other = torch.empty(total // 4, dtype=torch.uint8, device="cuda")
    model, batch = bench.decoder(rows=total // 10**9)
    with warnings.catch_warnings(record=True) as warned:
        plan = optimize(model, batch, "auto", host_budget="8GB", **bench.options)
    plan.apply(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for length in [2048, *random.Random(0).sample(range(700, 2048), 14), 2048]:
        model(batch[:, :length]).backward()
        optimizer.step()
        optimizer.zero_grad()
    peak = torch.cuda.max_memory_allocated()
    row = {
        "setting": "16 lengths",
        "peak_bytes": peak - other.nbytes,
        "budget_bytes": plan.budget_bytes,
    }
    yield row | {
        "fits": row["peak_bytes"] <= plan.budget_bytes,
        "remark": f"{peak / total:.0%} of the card",
    }
    guessed = any("rates are a guess" in str(each.message) for each in warned)
    yield {"setting": "hardware", "remark": "no preset" if guessed else "has a preset"}


PARTS = {
    "decoder": partial(promises, Bench.decoder, False),
    "decoder-deterministic": partial(promises, Bench.decoder, True),
    "convnet": partial(promises, Bench.convnet, False),
    "convnet-deterministic": partial(promises, Bench.convnet, True),
    "sliced-losses": sliced_losses,
    "cudnn": cudnn_algorithms,
    "asserts": device_asserts,
    "tf32": tf32,
    "full-fine-tune": full_fine_tune,
    "streams": second_stream,
    "left-open": left_open,
    "compiled": compiled,
    "auto": auto,
}
GPU_ONLY = {"streams", "left-open", "compiled", "auto"}


def run_part(name, device, pipe):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        try:
            for row in PARTS[name](Bench(device, folder)):
                pipe.send(row)
        except Exception as error:
            pipe.send({"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]})
            raise


def rows_of(name, device):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=run_part, args=(name, device, theirs))
    process.start()
    theirs.close()
    process.join(PART_SECONDS)
    is_late, rows = process.is_alive(), []
    process.kill()
    process.join()
    try:
        while True:
            rows.append(ours.recv())
    except EOFError:
        if process.exitcode and not any("error" in row for row in rows):
            rows.append({"error": "too slow" if is_late else f"crashed: {process.exitcode}"})
    return [{"part": name} | row for row in rows]


def table(rows):
    shown = [key for key in COLUMNS if any(row.get(key, "") != "" for row in rows)]
    cells = [[key.replace("_bytes", "").replace("_", " ") for key in shown]]
    cells += [[COLUMNS[key](row[key]) if key in row else "" for key in shown] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--output", default="gpu_check.json")
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("there is no GPU here. Use --device cpu to try the script itself")
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    device = torch.cuda.get_device_name() if on_gpu else "cpu"
    results = {"device": device, "torch": torch.__version__, "rows": (rows := [])}
    for name in arguments.parts or [name for name in PARTS if on_gpu or name not in GPU_ONLY]:
        print(f"{name} ...", file=sys.stderr, flush=True)
        rows += rows_of(name, arguments.device)
        Path(arguments.output).write_text(json.dumps(results, indent=1) + "\n")
    print(f"{device}, torch {torch.__version__}\n{table(rows)}")
    failed = (
        "error" in row or not (row.get("exact", True) and row.get("fits", True)) for row in rows
    )
    return int(any(failed))


if __name__ == "__main__":
    sys.exit(main())
