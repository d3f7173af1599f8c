"""What the cost models need to know about a machine."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from .devices import KINDS, DeviceKind

Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Bytes = Annotated[int, Field(ge=0, strict=True)]


class Hardware(BaseModel):
    """One training device, and the link to where it offloads. Rates are per second."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1]
    name: str
    device: Literal["cpu", "cuda"]
    cards: tuple[str, ...] = ()
    """The names that CUDA gives to the cards which have these rates."""
    capability: tuple[int, int] = (8, 0)
    """CUDA's compute capability, on which the choice of attention kernel depends."""
    multiprocessors: Annotated[int, Field(gt=0)] = 148
    """Some kernels take scratch memory for each. The default is safe for every preset."""
    memory_bytes: Bytes | None = None
    """The device's capacity. Left out, it is read from this machine."""
    headroom_bytes: Bytes = 0
    """What the device needs besides tensors: its context, and fragmentation."""
    workspace_bytes: Bytes = 0
    """What libraries take from the allocator for good. It counts towards the budget."""
    host_memory_bytes: Bytes | None = None
    """The RAM behind one device. By default, offloading may take half."""
    efficiency: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the rates below that real work reaches."""
    flops: dict[str, Rate]
    """Matrix-multiply FLOPs by dtype name, and for `tf32`. Others take the rate of `float32`."""
    op_flops: dict[str, Rate] = {}
    """The `float32` rates of op families that do not run at the matrix-multiply rate."""
    op_seconds: dict[str, Seconds] = {}
    """Measured times of single calls, which take the place of the roofline."""
    memory_bandwidth: Rate
    offload_bandwidth: Rate
    fetch_bandwidth: Rate
    launch_seconds: Seconds
    record_seconds: Seconds = 45e-6
    """The host's time to put one op on the tape, and again to replay it."""
    region_seconds: Seconds = 100e-6
    """What it takes to start one replay, besides its ops."""

    @property
    def kind(self) -> DeviceKind:
        return KINDS[self.device]

    @field_validator("device", mode="before")
    @classmethod
    def _in_any_case(cls, device: object) -> object:
        return device.strip().lower() if isinstance(device, str) else device

    @model_validator(mode="after")
    def _has_a_default_rate(self) -> Hardware:
        if "float32" not in self.flops:
            raise ValueError("flops needs a rate for float32")
        return self
