"""The settings of a run. Imports neither Ray nor torch, so a mistake is reported at once."""

from prefray.config.data import Columns, DataConfig, Source
from prefray.config.load import ConfigLike, load_config
from prefray.config.loss import LossConfig
from prefray.config.schema import Config, TrainConfig

__all__ = [
    "Columns",
    "Config",
    "ConfigLike",
    "DataConfig",
    "LossConfig",
    "Source",
    "TrainConfig",
    "load_config",
]
