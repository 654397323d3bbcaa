"""From final hidden states to the log-probabilities of the targets."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from prefray.model.towers import is_multimodal, language_decoder, output_head

# Logits that are in fp32 at one time. On a CPU they should stay in the processor's cache.
BLOCK_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 27, "meta": 1 << 27}


class IdentityDecoder(nn.Module):
    """Takes the place of a decoder, and hands back the hidden states that it is given."""

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> "DecoderOutput":
        return DecoderOutput(inputs_embeds)


class DecoderOutput(tuple[Tensor]):
    """Like a decoder's output, with None for all but the last hidden state."""

    def __new__(cls, hidden: Tensor) -> "DecoderOutput":
        return super().__new__(cls, (hidden,))

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def split(model: PreTrainedModel) -> tuple[nn.Module, nn.Module]:
    """The model's decoder, and a view of the model without it.

    The view shares the weights and runs the model's own forward, so every cap and scale around the
    output layer applies without prefray knowing of it.
    """
    decoder = body = language_decoder(model)
    if is_multimodal(model) and output_head(model) not in model.base_model.modules():
        body = model.base_model  # It only adds other media to the decoder's input.

    def without_decoder(module: nn.Module) -> nn.Module:
        if module is body:
            return IdentityDecoder()
        view = copy.copy(module)
        view._modules = {
            name: without_decoder(child) if body in child.modules() else child
            for name, child in module.named_children()
        }
        return view

    return decoder, without_decoder(model)


class TargetLogps(torch.autograd.Function):
    """Log-softmax in fp32, picked at the targets, that keeps no fp32 copy of the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.rows = max(1, BLOCK_ELEMENTS[logits.device.type] // logits.shape[1])
        ctx.save_for_backward(logits, targets)
        blocks = zip(logits.split(ctx.rows), targets[:, None].split(ctx.rows), strict=True)
        return torch.cat([x.log_softmax(1, torch.float32).gather(1, at) for x, at in blocks])[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, targets = ctx.saved_tensors
        result = torch.empty_like(logits)
        parts = (logits, targets[:, None], grad[:, None], result)
        for x, at, upstream, out in zip(*(part.split(ctx.rows) for part in parts), strict=True):
            out.copy_(x.softmax(1, torch.float32).mul_(-upstream).scatter_add_(1, at, upstream))
        return result, None


def fusable_target_logps(logits: Tensor, targets: Tensor) -> Tensor:
    """`TargetLogps`, written so that the compiler makes one pass over the logits each way."""
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    wide = logits.float()
    return wide.where(is_target, 0).sum(1) - wide.logsumexp(1)


class FrozenHead(torch.autograd.Function):
    """Goes through a head that is not trained, and back at once, so its logits are never kept.

    A token's gradient is then known but for one factor, which the loss gives later.
    """

    @staticmethod
    def forward(
        ctx: Any, head: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, targets: Tensor
    ) -> Tensor:
        with torch.enable_grad():
            logps = head(hidden := hidden.detach().requires_grad_(), targets)
            ctx.save_for_backward(*torch.autograd.grad(logps.sum(), hidden))
        return logps.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        (directions,) = ctx.saved_tensors
        return None, (directions * grad[:, None]).to(directions.dtype), None
