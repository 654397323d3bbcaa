"""Put the trained weights together with all that training leaves alone."""

import copy
from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor
from transformers import PreTrainedModel

from prefray.model import lora
from prefray.model.export import FILE_BYTES, Weights, cast, write_model
from prefray.model.load import Precision, mapped, read_mapped
from prefray.model.processor import ProcessorFiles
from prefray.model.source import PEFT_PREFIX, ModelSource
from prefray.model.towers import is_within, path_of, renaming, towers
from prefray.model.weights import Fetch, is_tied, plain_weights, unties
from prefray.storage import Folder, staged


class Exporter:
    """Writes a trained model so that it loads as its source does.

    It reads what it needs of the source when it is made, since the files may change during the run.
    """

    def __init__(
        self, model: PreTrainedModel, source: ModelSource, precision: Precision, as_adapter: bool
    ) -> None:
        self.model, self.source, self.as_adapter = model, source, as_adapter
        self.processor = ProcessorFiles(source)
        self.whole = model
        """Has the class, the configuration and the names of the source's files."""
        self.towers: list[str] = []
        self.untrained: Weights = {}
        """What the export takes from the source as it is."""
        if source.is_multimodal:
            self.read_towers(precision)
        if as_adapter and source.adapter:
            self.untrained |= self.resized(precision) | lora.frozen_part(model, source.adapter)
        self.unrounded: Weights = {}
        """Frozen weights that the trainer holds with fewer digits than the files have."""
        if lora.is_adapted(model) and not as_adapter and precision == "bf16":
            start = mapped(source, precision)
            lora.adapt(start, source)
            self.unrounded = {
                lora.base_name(name): weight.detach().clone()
                for name, weight in start.named_parameters()
                if weight.dtype != torch.bfloat16
            }

    def read_towers(self, precision: Precision) -> None:
        self.whole = whole = read_mapped(self.source, precision, self.source.whole_class)
        if type(whole) is type(self.model):  # Otherwise the adapter has nothing for the towers.
            lora.adapt(whole, self.source)
        self.towers = towers(whole)
        if not self.as_adapter:
            groups = plain_weights(whole, wanted=lambda name: is_within(name, self.towers))
            self.untrained = {name: w.clone() for group in groups for name, w in group.items()}
        elif lora.is_adapted(whole):
            saved = lora.adapter_weights(whole, dict(whole.named_parameters()))
            self.untrained = {name: w for name, w in saved.items() if is_within(name, self.towers)}
        whole.to("meta")

    def resized(self, precision: Precision) -> Weights:
        """An adapter that adds tokens may lack their rows of the embeddings or of the head."""
        if not self.source.resizes:
            return {}
        start = mapped(self.source, precision)
        lora.adapt(start, self.source)
        ends = [start.get_input_embeddings(), start.get_output_embeddings()]
        return {
            name: weight.detach().clone()
            for end in ends
            for name, weight in end.named_parameters(path_of(start, end))
            if not weight.requires_grad and ".original_module." not in name
        }

    def write_adapter(
        self, trained: Weights, folder: Folder, dtype: torch.dtype = torch.float32
    ) -> None:
        weights = lora.adapter_weights(self.model, trained)
        settings = copy.deepcopy(self.model.peft_config[lora.NAME])
        settings.inference_mode, settings.revision = True, self.source.commit
        weights |= self.untrained
        # peft matches by name, and the two classes that load such a checkpoint differ in names.
        renamed = renaming(self.model, self.whole)
        weights |= {renamed(name): weight.clone() for name, weight in weights.items()}
        if not isinstance(settings.target_modules, str | None):
            settings.target_modules = {
                *settings.target_modules,
                *map(renamed, settings.target_modules),
            }
        if self.towers and type(self.whole) is not type(self.model) and not self.source.adapter:
            settings.exclude_modules = lora.pattern_of(sorted({*self.towers, *towers(self.model)}))
        with staged(folder) as local:
            lora.save_adapter(
                {PEFT_PREFIX + k: cast(w, dtype) for k, w in weights.items()}, settings, local
            )
        self.processor.write(folder)

    def write_model(
        self, fetch: Fetch, folder: Folder, ranks: int = 1, dtype: torch.dtype = torch.float32
    ) -> None:
        config = copy.deepcopy(self.whole.config)
        if self.whole is not self.model:
            config.get_text_config().vocab_size = self.model.config.get_text_config().vocab_size
        if (tied := is_tied(self.model) and not unties(self.model)) != is_tied(self.whole):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied
        elif unties(self.model):
            config.get_text_config().tie_word_embeddings = False
        size = sum(getattr(w, "ds_numel", w.numel()) for w in self.model.parameters())
        groups = chain(self.language_weights(fetch), [self.untrained] if self.untrained else [])
        write_model(
            self.whole,
            config,
            groups,
            folder,
            4 * size // ranks if ranks > 1 else FILE_BYTES,
            dtype,
        )
        self.processor.write(folder)

    def language_weights(self, fetch: Fetch) -> Iterator[Weights]:
        def exact(name: str) -> Tensor:
            weight = fetch(name)  # The other ranks ask for every weight.
            if weight.dtype == torch.float32:
                return weight
            return self.unrounded.get(lora.base_name(name), weight).to(weight.device)

        renamed = renaming(self.model, self.whole)
        for group in plain_weights(self.model, exact):
            weights = {renamed(name): weight for name, weight in group.items()}
            yield {name: w for name, w in weights.items() if not is_within(name, self.towers)}
