"""Compile parts of a model with `torch.compile`, and go on without it where that fails."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch

# Rounding where uncompiled code rounds keeps the policy and the reference in step.
OPTIONS: dict[str, Any] = {"emulate_precision_casts": True}


class Compiler:
    """Compiles functions on their first call, and remembers why if it cannot."""

    def __init__(self) -> None:
        import torch._functorch.config
        import torch.fx.experimental._config

        self.failure: str | None = None
        # Only lengths vary. Two that happen to be equal in the first pack must not stay tied.
        torch.fx.experimental._config.use_duck_shape = False
        torch._dynamo.config.specialize_float = True
        # Each kind of layer has a graph with gradients and one without.
        torch._dynamo.config.recompile_limit = 32
        # A backward pass that fails to compile must do so here, where there is a way out.
        torch._functorch.config.force_non_lazy_backward_lowering = True
        for part in ("dynamo", "inductor"):
            logging.getLogger(f"torch._{part}").setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", module=r"torch\._(inductor|dynamo)")

    def __call__[**P, T](
        self, function: Callable[P, T], instead: Callable[P, T] | None = None
    ) -> Callable[P, T]:
        """After a failure, calls go to `instead`, which by default is the function as it is."""
        compiled = torch.compile(function, dynamic=True, options=OPTIONS)
        has_run = False

        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            nonlocal has_run
            # What has run compiled stays so, since recomputing must repeat the forward pass.
            if has_run or not self.failure:
                try:
                    result, has_run = compiled(*args, **kwargs), True
                    return result
                except torch._dynamo.exc.TorchDynamoException as error:
                    cause = getattr(error, "inner_exception", error)
                    if isinstance(cause, torch.OutOfMemoryError):
                        raise cause from None
                    has_run, self.failure = False, f"{cause!r:.200}"
            return (instead or function)(*args, **kwargs)

        return call
