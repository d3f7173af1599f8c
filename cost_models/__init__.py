"""Bytes, FLOPs, time and transfer of one op on given hardware, and optimizer state."""
