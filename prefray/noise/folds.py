"""Cross-fitting: split pairs into folds, and draw findings from their held-out margins."""

import numpy as np

from prefray.data.pairset import Indices, PairSet
from prefray.data.votes import votes
from prefray.errors import PrefrayError
from prefray.noise.estimate import Floats, binned
from prefray.noise.findings import Findings, Sample
from prefray.noise.labels import Labels, annotator_names


def assign_folds(pairs: PairSet, count: int, seed: int) -> Indices:
    """Each pair's fold. A prompt stays whole, unless it is a template too common for one fold."""
    _, prompts, sizes = np.unique(
        pairs.column("prompt_key"), return_inverse=True, return_counts=True
    )
    too_common = sizes[prompts] > len(pairs) / count
    keys = np.where(too_common, Labels.of(pairs).units, pairs.column("prompt_key"))
    _, units = np.unique(keys, return_inverse=True)
    if (found := units.max() + 1) < count:
        raise PrefrayError(
            f"an audit in {count} folds (noise.folds) needs {count} different prompts or more,"
            f" and the data has {found}"
        )
    folds: Indices = (np.random.default_rng(seed).permutation(found) % count)[units]
    return folds


def cross_fitted(pairs: PairSet, scaled: Floats) -> Findings:
    labels = Labels.of(pairs)
    sample = Sample(binned(scaled), labels.sides, labels.annotators)
    usable = labels.single & (scaled != 0)
    return Findings(
        sample.part(usable & votes(pairs).first), annotator_names(pairs), sample.part(usable)
    )
