"""The one table of facts about ops that their schemas and tags do not give."""

import functools
from fnmatch import fnmatchcase


class Ops:
    """Shell patterns. Each matches an op's name, or that without underscores and `native_`."""

    def __init__(self, *patterns: str) -> None:
        self.patterns = " ".join(patterns).split()
        self._matches = functools.cache(self._match)

    def _match(self, name: str) -> bool:
        return any(fnmatchcase(each, p) for each in (name, stem(name)) for p in self.patterns)

    def __contains__(self, name: str) -> bool:
        return self._matches(name)


def stem(name: str) -> str:
    return name.strip("_").removeprefix("native_")


# What they do
MATMULS = Ops("mm addmm bmm baddbmm addbmm mv addmv dot scaled_mm grouped_mm mkldnn_rnn_layer*")
ALLOCATIONS = Ops("empty empty_like empty_strided new_empty new_empty_strided")
LOOKUPS = Ops("embedding index index_select gather")
ARITHMETIC = Ops("add sub mul div")
SCALINGS = Ops("div_ mul_")
MASK_DRAWS = Ops("bernoulli_")
REDUCTIONS = Ops("sum mean amax amin prod var std linalg_vector_norm")
NORMS = Ops("layer_norm batch_norm group_norm")
SELECTIONS = Ops("nonzero masked_select unique2 unique_consecutive unique_dim")
"""The first dimension of their results is at most the number of elements in their input."""

# What their schemas leave out
UNDECLARED_VIEWS = Ops("unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk")
SPARSE_COPIES = Ops("t transpose permute unsqueeze select")
"""Views of a dense tensor, and copies of a sparse one."""
RESIZES = Ops("resize_ resize_as_ set_ _resize_output_")
OPAQUE_WORKSPACES = Ops("mkldnn_rnn_layer _cudnn_rnn miopen_rnn")
"""They save a workspace that is empty when fake."""

# Whether a replay gives the same bits
FILL_ALL_RESULTS = Ops("layer_norm batch_norm group_norm fused_rms_norm dropout max_pool*")
SAVE_UNWRITTEN_BYTES = Ops(
    "*Attention* Cudnn* Miopen* Ctc* EmbeddingBag* *Rnn* LogSigmoid* NllLoss*"
)
"""Autograd nodes, some of whose saves without a gradient differ from run to run."""
NEVER_REPEAT = Ops("_cudnn_rnn miopen_rnn")
DECOMPOSITIONS = Ops("_linalg_svd _linalg_eigh linalg_eig")
"""Under a dispatch mode torch asks them for vectors too, which changes their values' bits."""
ATOMIC_ON_CUDA = Ops(
    "index_add index_reduce scatter_add scatter_reduce scatter put index_put index_copy",
    "index_put_impl bincount histc cumsum",
)

# Their scratch memory
ELEMENTWISE_LOSSES = Ops("mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy")
"""They reduce into the tensor of per-element losses, whose storage stays as large."""
NEED_CONTIGUOUS = Ops("*softmax* *layer_norm* *rms_norm*")
CUDNN_RNNS = Ops("cudnn_rnn cudnn_rnn_backward")
"""They cannot be made up again, so their workspaces are measured as the traced step runs."""
_WELL_KNOWN = (
    "*softmax* *_norm* *_pool* *upsample* *dropout* *mse_loss* *nll_loss* *foreach* cat to_copy "
    "copy constant_pad_nd cumsum max min embedding index index_select gather"
)
LEAN_ON_CUDA = Ops(
    _WELL_KNOWN,
    "stack fill zero roll flip scatter tril triu argmax any all repeat local_scalar_dense",
    "bernoulli uniform normal slice_backward select_backward masked_fill unsafe_index",
    "*pad* *_like new_* *fused* *lu_backward *softplus*",
    *CUDNN_RNNS.patterns,
)
"""Like pointwise ops, they take none beyond what a formula gives them."""
SAFE_TO_PROBE_ON_CUDA = Ops(
    _WELL_KNOWN,
    "clone sum mean amax amin var std embedding_dense_backward index_put index_put_impl",
    "index_add scatter_add sort topk",
)
"""Like pointwise ops, they assert nothing, or only that an index is in range, as zero is."""
