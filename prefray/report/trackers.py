"""Send each line of metrics to TensorBoard and to Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from prefray.config import Config
from prefray.errors import explained, needs_extra
from prefray.errors.redact import redact, redact_tree
from prefray.storage import Folder

type Tracker = Callable[[dict[str, Any]], None]


@contextmanager
def tracking(
    config: Config, identity: str, folder: Folder, local: Path, done: int
) -> Iterator[list[Tracker]]:
    """`done` is the update after which the run starts."""
    for name in config.trackers:
        if not find_spec(name):
            raise needs_extra(name, f"trackers: [{name}]")
    with ExitStack() as stack:
        trackers = []
        with explained("cannot start a tracker", Exception):
            if "tensorboard" in config.trackers:
                trackers.append(stack.enter_context(tensorboard(folder, done)))
            if "wandb" in config.trackers:
                trackers.append(
                    stack.enter_context(weights_and_biases(config, identity, folder, local))
                )
        yield trackers


@contextmanager
def tensorboard(folder: Folder, done: int) -> Iterator[Tracker]:
    from torch.utils.tensorboard.writer import SummaryWriter

    # The purge hides what a killed run logged after its last checkpoint.
    with SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1) as writer:

        def log(line: dict[str, Any]) -> None:
            for name, value in numbers(line).items():
                if name != "step":
                    writer.add_scalar(name, value, line["step"])

        yield log


@contextmanager
def weights_and_biases(
    config: Config, identity: str, folder: Folder, local: Path
) -> Iterator[Tracker]:
    """The project, the entity and the key come from W&B's own environment variables."""
    import wandb

    with wandb.init(
        dir=str(local),
        id=identity,
        name=redact(folder.name),
        resume="allow",
        config=redact_tree(config.model_dump(mode="json")),
        # It would upload the command line and all that is printed, and either may hold a secret.
        settings=wandb.Settings(x_disable_meta=True, console="off"),
    ) as run:
        run.define_metric("*", step_metric="step")  # W&B's own step could not go back on resume.
        yield lambda line: run.log(numbers(line))


def numbers(line: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in line.items() if isinstance(value, int | float)}
