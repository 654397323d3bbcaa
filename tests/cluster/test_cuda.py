import pytest
import torch

from prefray.cluster.cuda import cuda_fault


def test_a_cpu_build_is_named(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    assert "is a CPU build" in cuda_fault()


@pytest.mark.parametrize(
    "cause",
    [
        "The NVIDIA driver on your system is too old (found version 11040)",
        "CUDA error: no kernel image is available for execution on the device",
    ],
)
def test_torchs_own_reason_is_passed_on(monkeypatch, cause):
    def refuse(*_, **__):
        raise RuntimeError(f"{cause}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch, "ones", refuse)
    assert cuda_fault().startswith(f"{cause}. torch {torch.__version__} needs a driver for CUDA")


def test_a_gpu_that_computes_has_no_fault(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    assert cuda_fault() is None
