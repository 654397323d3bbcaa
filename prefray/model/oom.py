"""Recognise running out of memory, and say how much there was."""

import re

import psutil
import torch


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator, cuBLAS, Triton and NCCL have only words for it."""
    words = re.search("can't allocate memory|out of memory|ALLOC_FAILED", str(error))
    return bool(words and isinstance(error, RuntimeError)) or isinstance(
        error, torch.OutOfMemoryError | MemoryError
    )


def memory_sizes() -> str:
    """A sentence on this process's device."""
    if torch.cuda.is_initialized():
        device, (free, total) = "GPU", torch.cuda.mem_get_info()
        own = torch.cuda.memory_reserved()
    else:
        machine = psutil.virtual_memory()
        device, free, total = "machine", machine.available, machine.total
        own = psutil.Process().memory_info().rss
    return (
        f"The {device} has {total / 2**30:.1f} GiB, of which this process holds {own / 2**30:.1f}"
        f" and others {max(0, total - free - own) / 2**30:.1f}"
    )
