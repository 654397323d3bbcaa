"""See a run through: resume it, rebuild what it loses, and save it if it has to stop."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from prefray.cluster.connect import connected
from prefray.driver.checkpoints import Checkpoints
from prefray.driver.crew import Crew
from prefray.driver.finish import export
from prefray.driver.job import Job
from prefray.driver.loop import run_loop
from prefray.driver.online.contested import Contested
from prefray.driver.online.source import OnlineSource
from prefray.driver.output import Output, journals_of
from prefray.driver.session import Callback, Session
from prefray.driver.signals import Signals
from prefray.driver.source import Source
from prefray.driver.state import State
from prefray.errors import Lost, MemoryKill, PrefrayError, UpdateRefused
from prefray.losses import LossFunction
from prefray.model.memory import OutOfMemory, Plan
from prefray.model.objective import Objective
from prefray.report.console import say
from prefray.report.describe import plan_words
from prefray.report.progress import Progress


class Supervisor:
    """Runs the training loop from the last checkpoint, and again after each lost actor."""

    def __init__(
        self,
        job: Job,
        output: Output,
        loss: LossFunction | None = None,
        callbacks: Sequence[Callback] = (),
        started: float | None = None,
    ) -> None:
        """`output` must be open, and have the run recorded before `run`."""
        self.job, self.output, self.callbacks = job, output, callbacks
        self.objective = Objective(job.config.loss, loss)
        self.checkpoints = Checkpoints(output, job.config.checkpoint.keep)
        self.crew = Crew(job, loss, self.checkpoints)
        self.state, self.restarts = self.restored(), 0
        self.started = (started or time.monotonic()) - self.state.seconds

    def restored(self) -> State:
        state = State(self.job)
        self.checkpoints.restore(state, journals_of(self.job.config))
        if state.step:
            say(f"Resuming after update {state.step}")
        if state.trainer != self.job.config.trainer.model_dump():
            state.plan = None  # It was made for other ranks, or the user wants another.
        return state

    def run[T](self, finish: Callable[[Session, Source], T]) -> T:
        """Train to the end, and return what `finish` makes of it while the actors are still up."""
        with connected(), closing(self.crew):
            while True:
                signals = Signals()
                try:
                    return self.attempt(finish, signals)
                except Lost as lost:
                    self.crew.check()
                    if signals.received or self.restarts == self.job.config.cluster.restarts:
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

    def attempt[T](self, finish: Callable[[Session, Source], T], signals: Signals) -> T:
        job, state = self.job, self.state
        with self.crew.assembled(state), signals, Progress(state.step, job.steps) as progress:
            session = Session(
                *(job, state, self.crew, self.objective, self.output, self.checkpoints),
                *(self.callbacks, progress, signals, lambda: time.monotonic() - self.started),
            )
            with open_source(session) as source:
                try:
                    run_loop(session, source)
                except UpdateRefused as error:
                    if not state.updates:
                        raise
                    saved = export(session, f"model-step-{state.step}")
                    raise UpdateRefused(f"{error}. The last good weights are in {saved}") from None
                return finish(session, source)

    def recover(self, lost: Lost) -> None:
        self.restarts += 1
        say(f"Restart {self.restarts} of {self.job.config.cluster.restarts}: {lost}")
        if self.crew.holds(self.state):
            return
        self.crew.close()
        before, self.state = self.state, self.restored()
        self.state.precision, self.state.plan = before.precision, before.plan
        if isinstance(lost, OutOfMemory):
            self.state.plan = lost.plan
        elif isinstance(lost, MemoryKill) and before.plan:
            self.state.plan = Plan(before.plan.tokens_per_pack // 2 or 1, recompute=True)
        if self.state.plan and self.state.plan != before.plan:
            say(f"From now on it uses {plan_words(self.state.plan)}")

    def save(self, signals: Signals) -> None:
        wanted = self.state.updates and not (signals.insisted or self.checkpoints.failed)
        if wanted and self.crew.holds(self.state):
            try:
                with signals:
                    self.checkpoints.save(self.state, self.crew.trainers)
                say(f"Update {self.state.step} is saved; the same command goes on from there")
            except PrefrayError as error:
                say(f"The run could not be saved: {error}")


@contextmanager
def open_source(session: Session) -> Iterator[Source]:
    if not session.job.generation:
        yield Source(session)
        return
    kind = OnlineSource if session.job.config.online else Contested
    with closing(kind(session)) as source:
        source.start()
        yield source
