"""What the loop works with, from one start of the actors until the end or the next lost one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from prefray.driver.actors import RunActors
from prefray.driver.signals import Signals
from prefray.driver.state import State
from prefray.model.objective import Objective
from prefray.report.progress import Progress
from prefray.rundir.checkpoints import Checkpoints
from prefray.rundir.output import Output
from prefray.spec.run import RunSpec

type Callback = Callable[[dict[str, Any]], object]
"""Gets each update's metrics. Returning True ends the run early, with the model saved."""


@dataclass(frozen=True)
class LoopContext:
    """The parts of a run that the loop and its batch source use."""

    spec: RunSpec
    state: State
    actors: RunActors
    objective: Objective
    output: Output
    checkpoints: Checkpoints
    callbacks: Sequence[Callback]
    progress: Progress
    signals: Signals
    clock: Callable[[], float]
    """Seconds since the start, without the time for which the run was down."""
