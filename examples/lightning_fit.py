"""Lightning, with the plan as a callback."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from planner import lightning_callback


class Denoiser(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True)
        self.network = nn.TransformerEncoder(layer, 3)

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self.network(batch + torch.randn_like(batch)), batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


callback = lightning_callback("60%")
trainer = lightning.Trainer(
    max_epochs=1, callbacks=[callback], logger=False, enable_checkpointing=False
)
trainer.fit(Denoiser(), DataLoader(list(torch.randn(32, 64, 32)), batch_size=8))
print(callback.plan)
