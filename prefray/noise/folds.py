"""Cross-fitting: split pairs into folds, and draw findings from their held-out margins."""

import numpy as np

from prefray.data.groups import Floats, Indices
from prefray.data.pairset import PairSet
from prefray.errors import PrefrayError
from prefray.noise.estimate import binned
from prefray.noise.findings import Findings, HeldOutVotes
from prefray.noise.labels import Labels, annotator_names


def assign_folds(pairs: PairSet, count: int, seed: int) -> Indices:
    """Each pair's fold. A prompt stays whole, unless it is a template."""
    _, units = np.unique(Labels.of(pairs).units, return_inverse=True)
    if (found := units.max() + 1) < count:
        raise PrefrayError(
            f"an audit in {count} folds (noise.folds) needs {count} different prompts or more,"
            f" and the data has {found}"
        )
    folds: Indices = (np.random.default_rng(seed).permutation(found) % count)[units]
    return folds


def cross_fitted(pairs: PairSet, scaled: Floats) -> Findings:
    labels = Labels.of(pairs)
    sample = HeldOutVotes(binned(scaled), labels.sides, labels.annotators)
    usable = labels.single & (scaled != 0)
    # The pairs of one prompt are not independent, so the pooled rate takes one of them.
    _, firsts = np.unique(labels.units[usable], return_index=True)
    votes = sample.part(usable)
    return Findings(votes.part(firsts), annotator_names(pairs), votes)
