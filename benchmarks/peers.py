"""The ways people save activation memory today. Each changes a list of blocks in place."""

from functools import cache, partial

import torch
import torch._functorch.config
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

aten = torch.ops.aten
EXPENSIVE = [
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
]


def whole_blocks(blocks, **options):
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)


def selective(blocks):
    whole_blocks(blocks, context_fn=partial(create_selective_checkpoint_contexts, EXPENSIVE))


@cache
def _with_share(share, backend):
    """A backend object of its own keeps each share's code apart in Dynamo's cache."""

    def compiler(graph, inputs):
        with torch._functorch.config.patch(activation_memory_budget=share):
            return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch._dynamo.config.recompile_limit = 256
    return compiler


def compiled(blocks, share, backend):
    for block in blocks:
        block.compile(backend=_with_share(share, backend), dynamic=False)


def compiled_checkpoints(blocks):
    """The checkpoint is inside the graph, so the compiler fuses what it recomputes."""

    def checkpointed(forward, *args, **kwargs):
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    compiled = torch.compile(checkpointed, backend=_with_share(1.0, "inductor"), dynamic=False)
    for block in blocks:
        block.forward = partial(compiled, block.forward)
