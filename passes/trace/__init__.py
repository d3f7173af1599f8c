"""Capture one whole step, forward and backward, and leave the model as it was."""
