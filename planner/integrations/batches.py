"""Build the largest batch that a data loader can give, without disturbing the loader."""

import sys
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from passes.devices import device_at
from passes.introspect.tensors import count_elements
from passes.sandbox import state_restored
from passes.sandbox.rng import PrivateRngMode, private_rng

# If this many examples from all over a dataset have one size, the rest are not loaded.
_SPOT_CHECKS = 1024
_FEW = 256

Sizes = dict[tuple[Any, ...], int]


def largest_batch(loader: object, is_thorough: bool = True) -> Any:
    """None if the loader's examples cannot be looked up, or its batches have no fixed length.

    Unless it `is_thorough`, it goes by a few examples, and only of a set that is plain data.
    """
    if not isinstance(loader, DataLoader):
        return None
    dataset, collate = loader.dataset, loader.collate_fn
    rows = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    if isinstance(dataset, IterableDataset) or not (
        rows and isinstance(dataset, Sized) and len(dataset)
    ):
        return None
    if not (is_thorough or _is_plain_data(dataset)):
        return None
    # Augmentations and masking draw random numbers, perhaps from generators of their own.
    with state_restored((collate, dataset), private_rng(device_at("cpu"))), PrivateRngMode():
        choices = _fullest_rows(_measure(dataset, is_thorough), min(rows, len(dataset)))
        batches = (collate([dataset[index] for index in choice]) for choice in choices)
        return max(batches, key=count_elements)


def _is_plain_data(dataset: Any) -> bool:
    """Looking up an example then runs none of the user's code, which might read on in a file."""
    datasets = sys.modules.get("datasets")
    is_a_table = datasets and type(dataset) is datasets.Dataset
    return dataset.format["type"] != "custom" if is_a_table else type(dataset) in (list, tuple)


def _measure(dataset: Any, is_thorough: bool) -> dict[int, Sizes]:
    def measured(stride: int) -> dict[int, Sizes]:
        return {index: dict(_sizes(dataset[index])) for index in range(0, len(dataset), stride)}

    stride = -(-len(dataset) // (_SPOT_CHECKS if is_thorough else _FEW))
    sizes = measured(stride)
    is_enough = stride == 1 or not is_thorough or all(s == sizes[0] for s in sizes.values())
    return sizes if is_enough else measured(1)


def _sizes(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], int]]:
    """The length of each dimension of each field."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _sizes(item, (*path, key))
    elif hasattr(value, "shape"):
        yield from (((*path, dim), length) for dim, length in enumerate(value.shape))
    elif isinstance(value, (str, list, tuple)):
        yield path, len(value)
        if value and not isinstance(value, str) and not all(type(v) is int for v in value[:8]):
            for position, item in enumerate(value[:8]):
                yield from _sizes(item, (*path, position))


def _fullest_rows(sizes: dict[int, Sizes], rows: int) -> list[list[int]]:
    """A batch that needs padding, which takes more memory, and one for collators that pack."""
    totals = {index: sum(own.values()) for index, own in sizes.items()}
    by_size = sorted(totals, key=totals.__getitem__, reverse=True)
    fields = dict.fromkeys(field for own in sizes.values() for field in own)
    longest = (max(by_size, key=lambda index: sizes[index].get(field, 0)) for field in fields)
    full = ([*dict.fromkeys([*longest, *by_size[:rows]])] + by_size[:1] * rows)[:rows]
    shorter = next((index for index in by_size if totals[index] < totals[by_size[0]]), None)
    return [full] if shorter is None or rows == 1 else [[*full[:-1], shorter], full]
