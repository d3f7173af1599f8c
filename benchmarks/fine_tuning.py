"""Steps that a tape alone cannot shrink, or that come from a fine-tuning library."""

import tempfile

import numpy as np
import torch
import transformers as hf
from torch import nn

from .architectures import GROUPED, IDS, add, text
from .meter import Job


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED, **IDS, use_cache=False))


def qlora():
    import peft

    with tempfile.TemporaryDirectory() as folder:
        llama().save_pretrained(folder)
        config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = hf.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config, device_map="cpu"
        )
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    return Job(model, text(), lambda output: output.loss)


class SupervisedStep(nn.Module):
    """What TRL's `SFTTrainer` runs for a batch, with its defaults but for checkpointing."""

    def __init__(self):
        import datasets
        import tokenizers
        import trl

        super().__init__()
        words = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "<end>": 2}, "<s>")
        )
        tokenizer = hf.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="<end>", pad_token="<pad>"
        )
        data = datasets.Dataset.from_dict({"input_ids": [[3, 4]]})
        settings = trl.SFTConfig(tempfile.gettempdir(), use_cpu=True, gradient_checkpointing=False)
        self.trainer = trl.SFTTrainer(
            llama(), settings, train_dataset=data, processing_class=tokenizer
        )
        self.model = self.trainer.model

    def forward(self, **batch):
        with torch.autocast("cpu", torch.bfloat16):
            return self.trainer.compute_loss(self.model, batch)


class RawSoftsign(torch.autograd.Function):
    """Like a Triton kernel, it fills memory where the dispatcher cannot see."""

    @staticmethod
    def forward(ctx, x):
        result, values = torch.empty_like(x), x.detach().numpy()
        np.divide(values, 1 + np.abs(values), out=result.numpy())
        ctx.save_for_backward(x)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].abs()).square()


class Residual(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.up, self.down, self.activation = nn.Linear(32, 128), nn.Linear(128, 32), activation

    def forward(self, x):
        return x + self.down(self.activation(self.up(x)))


def raw_kernel():
    return Job(
        nn.Sequential(*(Residual(RawSoftsign.apply) for _ in range(6))), torch.randn(2048, 32)
    )


class HeatEquation(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (Residual(torch.tanh) for _ in range(4))
        self.field = nn.Sequential(nn.Linear(2, 32), *blocks, nn.Linear(32, 1))

    def forward(self, points):
        points = points.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.field(points).sum(), points, create_graph=True)
        (curve,) = torch.autograd.grad(slope[:, 0].sum(), points, create_graph=True)
        return slope[:, 1] - curve[:, 0]


add("4-bit adapters", "bitsandbytes", "QLoRA", qlora)
add(
    "supervised fine-tuning",
    "trl",
    "SFTTrainer",
    lambda: Job(SupervisedStep(), text(), lambda loss: loss),
)
add("raw kernel", "torch", "RawKernel", raw_kernel)
add("physics-informed", "torch", "HeatEquation", lambda: Job(HeatEquation(), torch.rand(2048, 2)))
