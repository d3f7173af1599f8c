"""Real architectures, at sizes whose step takes a second or less on one core."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from passes.step.workload import describe_step

MODELS = {}


def benchmark(build):
    """A builder returns the model, its batch, and the blocks that people checkpoint by hand."""

    def seeded():
        torch.manual_seed(0)
        model, batch, blocks = build()
        return describe_step(model.train(), batch), list(blocks)

    MODELS[build.__name__] = seeded
    return seeded


def tokens(rows, length, vocabulary=400):
    ids = torch.randint(1, vocabulary, (rows, length))
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def pictures(rows, side):
    return {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(2, (rows,))}


@benchmark
def gpt2():
    config = hf.GPT2Config(
        n_layer=6, n_embd=160, n_head=5, vocab_size=400, bos_token_id=0, eos_token_id=0
    )
    model = hf.GPT2LMHeadModel(config)
    return model, tokens(8, 128), model.transformer.h


def llama_with(vocabulary, layers, width, rows):
    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=width // 16,
        num_key_value_heads=width // 32,
        vocab_size=vocabulary,
    )
    model = hf.LlamaForCausalLM(config)
    return model, tokens(rows, 192, vocabulary), model.model.layers


@benchmark
def llama():
    return llama_with(vocabulary=400, layers=6, width=160, rows=8)


@benchmark
def large_vocabulary():
    return llama_with(vocabulary=20000, layers=4, width=96, rows=4)


@benchmark
def wide_llama():
    config = hf.LlamaConfig(
        num_hidden_layers=3,
        hidden_size=512,
        intermediate_size=1376,
        num_attention_heads=8,
        num_key_value_heads=4,
        vocab_size=400,
    )
    model = hf.LlamaForCausalLM(config)
    return model, tokens(4, 384), model.model.layers


@benchmark
def wide_gpt2():
    config = hf.GPT2Config(
        n_layer=3, n_embd=512, n_head=8, vocab_size=400, bos_token_id=0, eos_token_id=0
    )
    model = hf.GPT2LMHeadModel(config)
    return model, tokens(4, 256), model.transformer.h


@benchmark
def t5():
    config = hf.T5Config(num_layers=3, d_model=128, d_ff=512, num_heads=4, d_kv=32, vocab_size=400)
    config.decoder_start_token_id = 0
    model = hf.T5ForConditionalGeneration(config)
    return model, tokens(8, 112), [*model.encoder.block, *model.decoder.block]


@benchmark
def vit():
    config = hf.ViTConfig(
        num_hidden_layers=6,
        hidden_size=160,
        intermediate_size=640,
        num_attention_heads=5,
        image_size=80,
        patch_size=8,
    )
    model = hf.ViTForImageClassification(config)
    return model, pictures(16, 80), (m for m in model.modules() if type(m).__name__ == "ViTLayer")


@benchmark
def resnet():
    config = hf.ResNetConfig(
        embedding_size=16, hidden_sizes=[64, 128, 256, 512], depths=[2, 3, 3, 2]
    )
    model = hf.ResNetForImageClassification(config)
    blocks = (layer for stage in model.resnet.encoder.stages for layer in stage.layers)
    return model, pictures(24, 128), blocks


class Stage(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.first = nn.Conv2d(before, after, 3, padding=1)
        self.second = nn.Conv2d(after, after, 3, padding=1)
        self.norms = nn.ModuleList(nn.GroupNorm(4, after) for _ in range(2))

    def forward(self, x):
        return F.silu(self.norms[1](self.second(F.silu(self.norms[0](self.first(x))))))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleList([Stage(3, 16), Stage(16, 32), Stage(32, 64)])
        self.bottom = Stage(64, 64)
        self.decoder = nn.ModuleList([Stage(128, 32), Stage(64, 16), Stage(32, 16)])
        self.head = nn.Conv2d(16, 3, 1)

    def forward(self, picture):
        x, skips = picture, []
        for stage in self.encoder:
            skips.append(stage(x))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for stage in self.decoder:
            x = stage(torch.cat([skips.pop(), F.interpolate(x, scale_factor=2)], 1))
        return F.mse_loss(self.head(x), picture)


@benchmark
def unet():
    model = UNet()
    return model, torch.randn(8, 3, 80, 80), [*model.encoder, model.bottom, *model.decoder]
