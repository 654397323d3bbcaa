import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def device(request):
    if request.config.option.on_cpu:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU; --on-cpu runs these tests without one")
    return torch.device("cuda")


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()
