"""Llama 3 on `meta`, to plan for a cluster from a laptop. Set LLAMA=70B for the larger one.

python -m planner examples/llama.py --budget auto --hardware h100 --fsdp 8 --fsdp-dtype bfloat16
"""

import os

import torch
import transformers as hf

SIZES = {"8B": (32, 4096, 14336, 32), "70B": (80, 8192, 28672, 64)}
layers, width, mlp_width, heads = SIZES[os.environ.get("LLAMA", "8B")]

config = hf.LlamaConfig(
    num_hidden_layers=layers,
    hidden_size=width,
    intermediate_size=mlp_width,
    num_attention_heads=heads,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=8192,
    use_cache=False,
)
with torch.device("meta"):
    model = hf.LlamaForCausalLM(config)

tokens = torch.zeros(2, 8192, dtype=torch.int64)  # One rank's batch.
sample_input = {"input_ids": tokens, "labels": tokens}
