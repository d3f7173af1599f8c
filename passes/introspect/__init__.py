"""Look at tensors, ops, modules and Python objects, in the same way in a trace and in a run."""
