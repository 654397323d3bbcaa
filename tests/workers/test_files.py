"""A model's files may change at any time. No role may follow them, or take them for the old."""

import os
import pickle
import shutil

import numpy as np
import pytest

from prefray import PrefrayError
from prefray.config.online import GenerationConfig
from prefray.model.source import locate
from prefray.rollout.engines.base import Sampling
from prefray.rollout.judges.classifier import ClassifierJudge
from prefray.workers import exact
from prefray.workers.generator import GeneratorWorker
from prefray.workers.reference import ReferenceWorker
from tests.helpers import by_pair, make_trainer, random_pairs, save_model
from tests.rollout.helpers import make_prompt, random_requests
from tests.rollout.judges.test_classifier import saved
from tests.workers.starts import save_start

PAIRS = random_pairs([(9, 5, 7), (3, 8, 2)])


def zero_the_weights(folder):
    """In place, as `cp` would, and with the size and the time that the files had."""
    for path in folder.rglob("*.safetensors"):
        stat = path.stat()
        with path.open("r+b") as file:
            start = file.seek(8 + int.from_bytes(file.read(8), "little"))
            file.write(bytes(stat.st_size - start))
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def asker(role, source, config):
    """Starts the role, and returns a function that gives an answer of it."""
    if role == "judge":
        judge = ClassifierJudge(source, None, "fp32")
        return lambda: judge([make_prompt("red")], [" cat"])
    if role == "generator":
        generator = GeneratorWorker(source, "fp32", 64, GenerationConfig())
        return lambda: generator.generate(random_requests([4]), Sampling(()))[0][0].logps
    if role == "trainer":
        trainer = make_trainer(source, "fp32", 64, config())
        return lambda: by_pair(trainer.score, PAIRS)
    reference = ReferenceWorker(source, "fp32", 64)
    return lambda: by_pair(reference.score, PAIRS)


@pytest.mark.parametrize("role", ["reference", "trainer", "generator", "judge"])
def test_a_live_role_keeps_its_weights_and_a_new_one_refuses_others(config, tmp_path, role):
    saved(tmp_path, num_labels=1) if role == "judge" else save_model(tmp_path)
    sent = pickle.dumps(locate(str(tmp_path)))
    ask = asker(role, pickle.loads(sent), config)
    before = ask()
    zero_the_weights(tmp_path)
    np.testing.assert_array_equal(ask(), before)
    with pytest.raises(PrefrayError, match="have changed since the run first read them"):
        asker(role, pickle.loads(sent), config)


@pytest.mark.parametrize("merge", ["", "model.lora.merge=true"])
@pytest.mark.parametrize("kind", ["gemma3-adapter", "added-frozen-tokens"])
def test_an_export_takes_nothing_from_changed_files(config, tmp_path, kind, merge):
    source = locate(str(save_start(tmp_path / "start", kind)[0]))
    trainer = make_trainer(source, "bf16", 64, config(*merge.split()))
    trainer.export(tmp_path / "before")
    zero_the_weights(tmp_path / "start")
    trainer.export(tmp_path / "after")
    (file,) = (tmp_path / "before").glob("*.safetensors")
    assert file.read_bytes() == (tmp_path / "after" / file.name).read_bytes()
    assert not exact.hold(trainer, source, trained=True)


def test_a_copy_of_the_same_files_is_taken_but_not_a_change_that_was_undone(tmp_path):
    source = locate(str(save_model(tmp_path / "model")))
    digest = source.digest
    shutil.copytree(tmp_path / "model", tmp_path / "copy")
    with pytest.raises(PrefrayError, match="have changed"), source.unchanged():
        zero_the_weights(tmp_path / "model")
        shutil.copytree(
            tmp_path / "copy", tmp_path / "model", dirs_exist_ok=True, copy_function=shutil.copy
        )
    ReferenceWorker(source, "fp32", 64)
    assert locate(str(tmp_path / "model")).digest == digest
