"""Two encoders with a contrastive loss, on captions of varying length."""

import torch
from torch import nn
from torch.nn import functional as F

import planner


def encoder(first):
    layer = nn.TransformerEncoderLayer(32, 2, 128, batch_first=True)
    return nn.Sequential(first, nn.TransformerEncoder(layer, 2))


images, texts = encoder(nn.Linear(48, 32)), encoder(nn.Embedding(100, 32))
log_scale = nn.Parameter(torch.tensor(2.0))
optimizer = torch.optim.AdamW([*images.parameters(), *texts.parameters(), log_scale])


@planner.within("25MB", optimizer=optimizer)
def contrastive_loss(patches, captions):
    seen, read = F.normalize(images(patches).mean(1)), F.normalize(texts(captions).mean(1))
    scores, pairs = log_scale.exp() * seen @ read.T, torch.arange(len(seen))
    return F.cross_entropy(scores, pairs) + F.cross_entropy(scores.T, pairs)


for length in (64, 8, 60):
    contrastive_loss(torch.randn(32, 36, 48), torch.randint(100, (32, length))).backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"{length} tokens: {contrastive_loss.plan.predicted_overhead:+.0%} time, predicted")
print(contrastive_loss.plan)
