"""Move weights from the trainer to generators, in buckets, over process groups of their own."""

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from prefray.cluster.host import BROKEN_LINK
from prefray.cluster.routes import Transport
from prefray.model.export import Weights, bucketed
from prefray.model.load import local_device

type Layout = list[tuple[str, str, tuple[int, ...], int, int]]
"""Each tensor's name, type and shape, and the bytes at which it starts and ends in its bucket."""

BUCKET_BYTES = {"cpu": 16 << 20, "cuda": 512 << 20}
"""Only a single layer or embedding makes a larger one."""
ALIGNMENT = 256
TIMEOUT = timedelta(minutes=3)


class WeightLink:
    """One process's end of a route. Member 0 sends.

    Whatever carries the buckets, gloo carries their descriptions, and so notices a dead peer.
    """

    def __init__(self, store: Store, transport: Transport, member: int, members: int) -> None:
        self.transport = transport
        self.device = torch.device("cpu") if transport == "gloo" else local_device()
        self.control: Any = dist.ProcessGroupGloo(store, member, members, TIMEOUT)
        self.bulk: Any = self.control
        if transport == "nccl":
            options = dist.ProcessGroupNCCL.Options()
            self.bulk = dist.ProcessGroupNCCL(PrefixStore("nccl", store), member, members, options)

    def send(self, layout: Layout, bucket: Tensor) -> None:
        bucket = bucket.to(self.device)
        if self.transport == "ipc":
            torch.cuda.synchronize()
            self.announce((layout, bucket.untyped_storage()._share_cuda_()))
            self.control.barrier().wait()  # The bucket must live until everyone has read it.
        else:
            self.announce((layout, None))
            self.bulk.broadcast(bucket, 0).wait()

    def receive(self) -> Iterator[Weights]:
        """The buckets of one update. Each is valid until the next is asked for."""
        while message := self.announce():
            layout, handle = message
            bucket = torch.empty(
                0 if handle else layout[-1][-1], dtype=torch.uint8, device=self.device
            )
            if handle:  # Its first field is the sender's number for this GPU.
                bucket.set_(torch.UntypedStorage._new_shared_cuda(bucket.get_device(), *handle[1:]))
            else:
                self.bulk.broadcast(bucket, 0).wait()
            yield views(layout, bucket)
            if handle:
                torch.cuda.synchronize()
                self.control.barrier().wait()

    def close(self) -> None:
        """A broadcast to a dead peer would hold up all later work on this GPU."""
        if self.bulk is not self.control:
            self.bulk.abort()
            self.bulk = self.control

    def announce(self, message: Any = None) -> Any:
        """Everyone gets what member 0 gives. It is read as a literal, so it can run no code."""
        text = torch.frombuffer(bytearray(repr(message).encode()), dtype=torch.uint8)
        size = torch.tensor(len(text))
        self.control.broadcast(size, 0).wait()
        text = text if self.control.rank() == 0 else torch.empty(int(size), dtype=torch.uint8)
        self.control.broadcast(text, 0).wait()
        return ast.literal_eval(text.numpy().tobytes().decode())


@torch.no_grad()
def send(links: Sequence[WeightLink], groups: Iterable[Weights], dtype: torch.dtype) -> None:
    """Every rank calls this and goes on to the end, as the others need its shards.

    So a broken link is only dropped here. Its receivers fail, which is how the driver learns of it.
    """
    working = list(links)

    def on_each(action: Callable[..., Any], *args: Any) -> None:
        for link in list(working):
            try:
                action(link, *args)
            except RuntimeError as error:
                if not BROKEN_LINK.search(str(error)):
                    raise
                working.remove(link)
                link.close()

    # Groups stay whole, since an engine may have to join tensors of one layer.
    for weights, _ in bucketed(groups, BUCKET_BYTES[local_device().type]):
        if working:
            on_each(WeightLink.send, *packed(weights, dtype))
    on_each(WeightLink.announce)


def packed(weights: Weights, dtype: torch.dtype) -> tuple[Layout, Tensor]:
    """Matrices travel as `dtype`. The rest is small, and a model may keep it in fp32."""
    layout: Layout = []
    end = 0
    for name, weight in weights.items():
        kind = dtype if weight.ndim > 1 and weight.is_floating_point() else weight.dtype
        start = end + -end % ALIGNMENT
        end = start + weight.numel() * kind.itemsize
        layout.append((name, str(kind).removeprefix("torch."), tuple(weight.shape), start, end))
    bucket = torch.empty(end, dtype=torch.uint8, device=local_device())
    for name, view in views(layout, bucket).items():
        view.copy_(weights[name])
    return layout, bucket


def views(layout: Layout, bucket: Tensor) -> Weights:
    return {
        name: bucket[start:end].view(getattr(torch, kind)).view(shape)
        for name, kind, shape, start, end in layout
    }
