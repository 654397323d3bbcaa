"""The settings of a run. Imports neither Ray nor torch, so a mistake is reported at once."""

from prefray.config.base import RoleConfig
from prefray.config.data import Columns, DataConfig, DataSource
from prefray.config.load import ConfigLike, load_config, with_own_loss
from prefray.config.loss import LossConfig
from prefray.config.schema import Config, LoraConfig, TrainConfig, TrainerConfig

__all__ = [
    "Columns",
    "Config",
    "ConfigLike",
    "DataConfig",
    "DataSource",
    "LoraConfig",
    "LossConfig",
    "RoleConfig",
    "TrainConfig",
    "TrainerConfig",
    "load_config",
    "with_own_loss",
]
