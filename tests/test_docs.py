"""The examples in the README and the docs run as written."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def stand_in_for(name):
    """A folder of that name takes the place of the hub."""
    hf, tokenizers, _ = map(pytest.importorskip, ["transformers", "tokenizers", "peft"])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<|endoftext|>": 0, "?": 1}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(name)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 2}
    hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=2, **sizes)).save_pretrained(name)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_examples(page, run, fresh_accelerate):
    for name in re.findall(r'^name = "(.*)"', page.read_text(), re.MULTILINE):
        stand_in_for(name)
    shutil.copytree(ROOT / "examples", "examples")
    names = {}
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "sh" else ():
            status, said = run(*shlex.split(line, comments=True)[3:])
            assert line.startswith("python -m planner ") and status == 0, said


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
