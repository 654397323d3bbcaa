"""See a run through: resume it, rebuild what it loses, and save it if it has to stop."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from prefray.cluster.connect import connected
from prefray.console import say
from prefray.driver.actors import RunActors
from prefray.driver.context import Callback, LoopContext
from prefray.driver.finish import export
from prefray.driver.loop import run_loop
from prefray.driver.online.cores import halve_cores
from prefray.driver.online.sampler import Sampler
from prefray.driver.online.source import OnlineSource
from prefray.driver.signals import Signals
from prefray.driver.source import BatchSource, OfflineSource, ThumbSource
from prefray.driver.state import State
from prefray.errors import ActorLost, MemoryKill, PrefrayError, UpdateRefused
from prefray.losses import LossFunction
from prefray.model.memory import MemoryPlan, OutOfMemory
from prefray.report.describe import plan_words
from prefray.report.progress import Progress
from prefray.rundir.checkpoints import Checkpoints
from prefray.rundir.output import Output, journals_of
from prefray.spec.objective import objective_of
from prefray.spec.run import RunSpec


class Supervisor:
    """Runs the training loop from the last checkpoint, and again after each lost actor."""

    def __init__(
        self,
        spec: RunSpec,
        output: Output,
        loss: LossFunction | None = None,
        callbacks: Sequence[Callback] = (),
        started: float | None = None,
    ) -> None:
        """`output` must be open, and have the run recorded before `run`."""
        self.spec, self.output, self.callbacks = spec, output, callbacks
        self.objective = objective_of(spec.config, loss, spec.report.get("thumbs_up", 0.5))
        self.checkpoints = Checkpoints(output, spec.config.checkpoint.keep)
        self.actors = RunActors(spec, self.objective, self.checkpoints)
        self.state, self.restarts = self.restored(), 0
        self.started = (started or time.monotonic()) - self.state.seconds

    def restored(self) -> State:
        state = State(self.spec)
        self.checkpoints.restore(state, journals_of(self.spec.config))
        if state.step:
            say(f"Resuming after update {state.step}")
        if state.trainer != self.spec.config.trainer.model_dump():
            state.plan = None  # It was made for other ranks, or the user wants another.
        return state

    def run[T](self, finish: Callable[[LoopContext, BatchSource], T]) -> T:
        """Train to the end, and return what `finish` makes of it while the actors are still up."""
        with connected(), closing(self):
            while True:
                signals = Signals()
                try:
                    return self.attempt(finish, signals)
                except ActorLost as lost:
                    self.actors.check()
                    if signals.received or self.restarts == self.spec.config.cluster.restarts:
                        self.save(signals)
                        signals.check()
                        raise PrefrayError(
                            f"{lost}. The run has restarted {self.restarts} time(s), which is the"
                            " limit (cluster.restarts); the same command resumes it"
                        ) from None
                    self.recover(lost)
                except BaseException:
                    self.save(signals)
                    raise

    def attempt[T](self, finish: Callable[[LoopContext, BatchSource], T], signals: Signals) -> T:
        spec, state = self.spec, self.state
        with (
            self.actors.started(state),
            signals,
            Progress(state.step, spec.steps, spec.config.loss.unit) as progress,
        ):
            context = LoopContext(
                *(spec, state, self.actors, self.objective, self.output, self.checkpoints),
                *(self.callbacks, progress, signals, lambda: time.monotonic() - self.started),
            )
            with open_source(context) as source:
                try:
                    run_loop(context, source)
                except UpdateRefused as error:
                    if not state.updates:
                        raise
                    self.checkpoints.finish()
                    saved = export(context, f"model-step-{state.step}")
                    raise UpdateRefused(f"{error}. The last good weights are in {saved}") from None
                return finish(context, source)

    def close(self) -> None:
        """A save that is still going on fails once its ranks are gone."""
        self.actors.close()
        with suppress(PrefrayError):
            self.checkpoints.finish()

    def recover(self, lost: ActorLost) -> None:
        self.restarts += 1
        say(f"Restart {self.restarts} of {self.spec.config.cluster.restarts}: {lost}")
        if self.actors.holds(self.state):
            return
        self.close()
        before, self.state = self.state, self.restored()
        self.state.precision, self.state.plan = before.precision, before.plan
        self.state.keep_scores_of(before)
        if isinstance(lost, OutOfMemory):
            self.state.plan = lost.plan
        elif isinstance(lost, MemoryKill) and before.plan:
            self.state.plan = MemoryPlan(
                before.plan.tokens_per_pack // 2 or 1, True, before.plan.recompute
            )
        if self.state.plan and self.state.plan != before.plan:
            say(f"From now on it uses {plan_words(self.state.plan)}")

    def save(self, signals: Signals) -> None:
        wanted = self.state.updates and not (signals.insisted or self.checkpoints.failed)
        if wanted and self.actors.holds(self.state):
            try:
                with signals:
                    self.checkpoints.save(self.state, self.actors.trainers)
                say(f"Update {self.state.step} is saved; the same command goes on from there")
            except PrefrayError as error:
                say(f"The run could not be saved: {error}")


@contextmanager
def open_source(context: LoopContext) -> Iterator[BatchSource]:
    online = context.spec.config.online
    if online and online.max_staleness:  # Before vLLM starts, which keeps the threads it finds.
        halve_cores(context.actors.roles)
    offline = ThumbSource if context.spec.config.loss.unit == "thumbs" else OfflineSource
    if not context.spec.generation:
        yield offline(context, None)
        return
    with closing(Sampler(context)) as sampler:
        sampler.start()
        yield OnlineSource(context, online, sampler) if online else offline(context, sampler)
