"""The scripts in `examples` run as written."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def script(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        try:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        finally:
            sys.modules.pop("model", None)
        return " ".join(capsys.readouterr().out.split())

    return run


def test_mixed_precision(script):
    assert "float16 autocast" in script("mixed_precision.py")


@pytest.mark.parametrize("name", ["contrastive.py", "diffusion.py", "preferences.py"])
def test_within(script, name):
    said = script(name)
    assert "Predicted peak" in said and "100% of" not in said


def test_accelerate(script, fresh_accelerate):
    assert "int64[4x128]" in script("accelerate_loop.py")


def test_lightning(script):
    pytest.importorskip("lightning")
    assert "float32[8x64x32]" in script("lightning_fit.py")


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled(script):
    torch.compiler.reset()
    budget, peak = map(float, re.findall(r"[\d.]+(?= MB)", script("compiled.py")))
    assert 0.8 * budget < peak <= budget


def test_trainer(script, tmp_path, fresh_accelerate):
    """With a local model in the place of the download."""
    hf, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0, "?": 1, "the": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(tmp_path)
    config = hf.GPT2Config(n_layer=3, n_embd=16, n_head=1, vocab_size=3)
    hf.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    assert "Predicted peak" in script("trainer.py", "--lora", "--model", str(tmp_path))


def test_the_gpu_check_runs_on_the_cpu(tmp_path):
    script, output = EXAMPLES.parent / "benchmarks" / "gpu_check.py", tmp_path / "out.json"
    command = [sys.executable, script, "--device=cpu", f"--output={output}", "decoder"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "every block checkpointed" in done.stdout, done.stderr
    planned = [row for row in json.loads(output.read_text())["rows"] if "budget_bytes" in row]
    assert len(planned) == 4 and all(row["exact"] and row["fits"] for row in planned)


@pytest.mark.parametrize(("engine", "said"), [("ddp", "DDP"), ("fsdp", "FSDP over 2 ranks")])
def test_distributed(engine, said):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", "distributed.py", engine]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(EXAMPLES.parent)}
    done = subprocess.run(
        command, cwd=EXAMPLES, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0 and said in " ".join(done.stdout.split()), done.stderr
