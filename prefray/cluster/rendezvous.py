"""How actors find each other for collectives, listening on their node's own address alone."""

import os
import socket
from datetime import timedelta
from typing import NamedTuple

import psutil
import ray
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

JOIN = timedelta(minutes=10)
hosted: list[TCPStore] = []
"""A store serves only while something refers to it."""


class Rendezvous(NamedTuple):
    """The address of the store through which a group's members find each other."""

    address: str
    port: int

    def store(self, timeout: timedelta = JOIN) -> TCPStore:
        use_node_interface()
        return TCPStore(self.address, self.port, is_master=False, timeout=timeout)


def host_rendezvous() -> Rendezvous:
    """Call in the actor that is to host it. torch's own listener would take every interface."""
    address = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    hosted.append(TCPStore(address, port, **options))  # type: ignore[arg-type]
    return Rendezvous(address, port)


def join_ranks(rendezvous: Rendezvous, rank: int, ranks: int, timeout: float) -> None:
    """Form torch's default process group."""
    # The driver notices a hung rank; this only has to outlast it, and the slowest rank's loading.
    patience = timedelta(hours=2, seconds=10 * timeout)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
        store=rendezvous.store(patience),
        rank=rank,
        world_size=ranks,
        timeout=patience,
    )


def use_node_interface() -> None:
    """gloo goes by the host's name, which often leads to loopback or to the wrong network."""
    address = ray.util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        if any(found.address == address for found in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if address == "127.0.0.1":
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
