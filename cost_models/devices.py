"""What costs differently on the CPU and on CUDA. None of it needs the device at hand."""

import math
from collections.abc import Iterable

from .call import Call
from .cuda_kernels import cuda_footprint
from .flops import family
from .memory import Footprint, estimate_footprint

_MIB = 1 << 20


class DeviceKind:
    """The CPU's rules, which other kinds override."""

    name = "cpu"
    is_host = True
    """Otherwise its work is queued, and its memory is apart from the host's."""
    scalar_bytes = 512
    """The last step's loss, a gradient scaler's state, wrapped Python scalars and the like."""

    def allocated_bytes(self, nbytes: int) -> int:
        """What a storage of this size takes from the allocator."""
        return nbytes

    def margin_bytes(self, sizes: Iterable[int]) -> int:
        """By how much storages of these sizes may take more than `allocated_bytes` says."""
        return 0

    def offloaded_bytes(self, nbytes: int) -> int:
        return nbytes

    def footprint(self, call: Call, multiprocessors: int) -> Footprint:
        """For calls that are not run to find out."""
        return estimate_footprint(call)

    def roofline(self, call: Call, compute: float, traffic: float) -> float:
        # oneDNN copies each operand of a convolution into and out of its layout.
        is_reordered = family(call).startswith("convolution")
        return compute + 2 * traffic if is_reordered else max(compute, traffic)


class _Cuda(DeviceKind):
    name = "cuda"
    is_host = False
    scalar_bytes = 16 * 512

    def allocated_bytes(self, nbytes: int) -> int:
        """A large block is handed out whole if 1 MiB or less of it would remain.

        In a new segment that remainder is known. In a used one it depends on history, and sizes
        that do not tile a segment are given the most that they were seen to lose on average.
        """
        size = -(-nbytes // 512) * 512
        if size <= _MIB or size % (2 * _MIB) == 0:
            return size
        if size < 10 * _MIB:  # These share segments of 20 MiB.
            sharers, remainder = divmod(20 * _MIB, size)
            usual = _MIB // 3
        else:
            sharers, remainder, usual = 1, -size % (2 * _MIB), _MIB // 6
        return size + max(usual, remainder // sharers if remainder <= _MIB else 0)

    def margin_bytes(self, sizes: Iterable[int]) -> int:
        """Each large block may lose up to 1 MiB, and those losses mostly average out."""
        return int(_MIB // 2 * math.sqrt(sum(size > _MIB for size in sizes)))

    def offloaded_bytes(self, nbytes: int) -> int:
        """Under stock `save_on_cpu`, whose pinned blocks round up to a power of two."""
        return nbytes and 1 << (nbytes - 1).bit_length()

    def footprint(self, call: Call, multiprocessors: int) -> Footprint:
        return cuda_footprint(call, multiprocessors)

    def roofline(self, call: Call, compute: float, traffic: float) -> float:
        return max(compute, traffic)


CPU, CUDA = DeviceKind(), _Cuda()
KINDS = {kind.name: kind for kind in (CPU, CUDA)}
