"""Plan what `torch.compile` has made, and leave the compiler itself alone.

Inductor's output is an eager program: a list of allocations and kernel launches. In a planned step
it is interpreted, so that each launch is an op for the tracer and the tape. A replay runs the same
kernel, and so gives the bits of the compiled model.
"""
