"""The user's training step: its model, batch, loss, optimizers and parallelism."""
