"""What the public roles have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, ClassVar, Self

from prefray.cluster.connect import connected
from prefray.cluster.placement import Placement, precision_for, role_needs
from prefray.config import ConfigLike, load_config
from prefray.config.stages import refuse_stages
from prefray.data.account import account, refuse_too_many_skipped
from prefray.data.pairset import PairSet
from prefray.data.prepare import Preparer
from prefray.errors import PrefrayError
from prefray.spec.models import length_limit, locate_policy, policy_tokenizer

type Rows = Iterable[dict[str, Any]]


def usable(preparer: Preparer, rows: Rows) -> PairSet:
    read = preparer.read([], "train", rows)
    if len(read.pairs.table):
        refuse_too_many_skipped(
            account(read, preparer.tokeniser.tokenizer), preparer.config.max_skipped
        )
    return read.pairs


class Role(ABC):
    """One role's workers, which a user drives directly."""

    name: ClassVar[str]

    def __init__(self, config: ConfigLike) -> None:
        self.config = load_config(config)
        refuse_stages(self.config)
        if self.config.loss.unit != "pairs":
            raise PrefrayError(
                f"the roles work with pairs; for {self.config.kind}, use prefray.train"
            )
        self.model = locate_policy(self.config)
        self.tokenizer = policy_tokenizer(self.config, self.model)
        self.max_length = length_limit(self.config, [self.model])
        with ExitStack() as stack:
            stack.enter_context(connected())
            placement = Placement(role_needs(self.config), self.config.cluster)
            placement.reserve_no_cpus()
            self.workers = stack.enter_context(placement.start(self.name))
            self.precision = precision_for(self.config.model.precision, self.workers)
            self.start()
            self.held = stack.pop_all()

    @abstractmethod
    def start(self) -> None: ...

    def refuse_closed(self) -> None:
        if not self.workers.actors:
            raise PrefrayError(f"this {self.name} is closed")

    def close(self) -> None:
        self.held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
