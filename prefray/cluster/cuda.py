"""Find out whether torch can compute on the GPU that Ray gave this process."""

import torch


def cuda_fault() -> str | None:
    """Why it cannot, or None if it can."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a CPU build. Install a build with CUDA"
    try:
        # Unlike `torch.cuda.is_available`, this gives the reason, and it runs a kernel.
        torch.ones(1, device="cuda").add(1).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        return (
            f"{cause}. torch {torch.__version__} needs a driver for CUDA {torch.version.cuda},"
            " and a GPU that it has kernels for"
        )
    return None
