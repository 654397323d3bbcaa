import gc
import re
import weakref
from types import SimpleNamespace

import pytest
import torch

from prefray.cluster.host import ActorHost, create, encode, run
from prefray.errors import NeedsChange, explained
from prefray.model.score import decoder_layers
from prefray.model.source import locate
from prefray.workers.reference import ReferenceWorker


def test_an_actor_frees_one_model_before_it_loads_the_next(model):
    host = SimpleNamespace(worker=ReferenceWorker(locate(str(model)), "fp32", 1024))
    host.worker.scorer.recompute_activations()  # Like compiling, it makes a layer refer to itself.
    create(host, weakref.ref(decoder_layers(host.worker.scorer.model)[0]))
    assert host.worker is None


def load_too_much():
    with explained("cannot load the weights", Exception):
        torch.empty(1 << 60)


@pytest.mark.parametrize("work", [load_too_much, lambda: torch.empty(1 << 60)])
@pytest.mark.parametrize(
    ("role", "setting"), [("trainer", "model.lora"), ("generator", "online.tensor_parallel")]
)
def test_running_out_of_memory_anywhere_gives_sizes_and_settings(role, setting, work):
    host = ActorHost(role)
    gc.enable()
    error = host.handle(encode(run, work)).error
    assert isinstance(error, NeedsChange)
    assert re.match(
        rf"the {role} ran out of memory. The machine has [\d.]+ GiB.*{setting}", str(error)
    )
