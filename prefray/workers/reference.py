"""The frozen model that the policy is measured against."""

import torch

from prefray.model.load import DTYPES, Precision, load_adapted, local_device
from prefray.model.probe import choose_scorer
from prefray.model.source import ModelSource
from prefray.model.span import span
from prefray.workers.scoring import ScoringWorker


class ReferenceWorker(ScoringWorker):
    """Scores replies with a model that never changes."""

    def __init__(
        self, source: ModelSource, precision: Precision, max_length: int, gpus: int = 1
    ) -> None:
        with source.unchanged():
            model = load_adapted(source, precision)
            for weight in model.parameters() if source.adapter else []:
                if weight.requires_grad:  # Not merged, so that it rounds as the policy does.
                    weight.data = weight.data.to(DTYPES[precision])
            devices = [torch.device("cuda", index) for index in range(gpus)]
            span(model.requires_grad_(False), devices if gpus > 1 else [local_device()])
        super().__init__(*choose_scorer(model, max_length))
