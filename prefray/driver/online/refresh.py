"""Iterative DPO: make the policy the reference, every so many updates."""

from collections import deque

from prefray.driver.context import LoopContext
from prefray.driver.exports import export_result, model_damage
from prefray.errors import PrefrayError

PREFIX = "reference-step-"


class ReferenceRefresher:
    """Copies the policy into the output, where the reference loads it, also after a restart."""

    def __init__(self, context: LoopContext, every: int) -> None:
        self.context, self.every = context, every
        self.loaded = 0
        """The step whose weights the reference has."""

    def round_start(self, step: int) -> int:
        return step - step % self.every

    def refresh(self) -> None:
        """Give the reference the weights for the next step. It must have no work in hand."""
        context, step = self.context, self.context.state.step
        if (start := self.round_start(step)) == self.loaded:
            return
        state, actors, name = context.state, context.actors, f"{PREFIX}{start}"
        if held_out := state.eval_reference:  # They are always measured against the first one.
            deque(actors.prefetcher.batches(held_out, held_out.order), 0)
        context.checkpoints.finish()  # The ranks read one set of files at a time.
        if start == step:
            export_result(actors.trainers, context.spec.models.tokenizer, context.output, name)
        elif damage := model_damage(context.output, name):
            raise PrefrayError(f"the run needs the reference of update {start}, but {damage}")
        assert actors.reference and state.precision
        folder, trusted = context.output.folder / name, context.spec.config.model.trust_remote_code
        actors.reference.load_export(
            folder, trusted, state.precision, context.spec.longest_sequence
        )
        actors.reference.prepare(context.spec.config.trainer, state.plan)
        self.loaded = start
        self.prune()

    def prune(self) -> None:
        """Remove the copies that neither the run nor any of its checkpoints needs."""
        output, steps = self.context.output, self.context.checkpoints.steps()
        needed = {f"{PREFIX}{start}" for start in (self.loaded, *map(self.round_start, steps))}
        for name in output.names() - needed:
            if name.startswith(PREFIX) and output.written.listed(name):
                with output.writing():
                    output.written.remove(name, self.context.actors.trainers.digest_files)
