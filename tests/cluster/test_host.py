import weakref
from types import SimpleNamespace

from prefray.cluster.host import create
from prefray.model.score import decoder_layers
from prefray.model.source import locate
from prefray.workers.reference import ReferenceWorker


def test_an_actor_frees_one_model_before_it_loads_the_next(model):
    host = SimpleNamespace(role=ReferenceWorker(locate(str(model)), "fp32", 1024))
    host.role.scorer.recompute_activations()  # Like compiling, it makes a layer refer to itself.
    create(host, weakref.ref(decoder_layers(host.role.scorer.model)[0]))
    assert host.role is None
