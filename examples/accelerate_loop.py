"""A loop of one's own on Accelerate, in bfloat16 and with gradient accumulation."""

import torch
import transformers as hf
from accelerate import Accelerator
from torch.utils.data import DataLoader

from planner import within


def pad(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.sign(), "labels": ids.where(ids > 0, -100)}


config = hf.GPT2Config(
    n_layer=3, n_embd=64, n_head=4, vocab_size=256, eos_token_id=0, bos_token_id=0
)
model = hf.GPT2LMHeadModel(config)
loader = DataLoader([torch.randint(1, 256, (n,)) for n in range(8, 136, 8)], 4, collate_fn=pad)

accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)


@within("10MB", optimizer=optimizer)
def compute_loss(batch):
    return model(**batch).loss


for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(compute_loss(batch))
        optimizer.step()
        optimizer.zero_grad()
print(compute_loss.plan)
