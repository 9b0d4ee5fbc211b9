"""The moves and the models run uncompiled here, against sums over whole candidates."""

import itertools
from collections import Counter

import numpy as np
import pytest

from bharal import Bits, Choice, Integer, Permutation, Subset
from bharal.optimize.config import DiscreteConfig, to_record_array
from bharal.optimize.genome import Genome
from bharal.optimize.methods import additive_model, moves
from bharal.optimize.methods.additive_model import Encoding

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")  # in the random generator

CONFIG = to_record_array(DiscreteConfig()).view(np.recarray)[0]
GENOME = Genome(
    {
        "order": Permutation([0, 0, 1, 2, 3, 3, 4]),
        "mask": Bits(4),
        "sites": Subset(8, 3),
        "levels": Integer([2, 0, -1], [5, 0, 3]),
        "kinds": Choice(range(3), 4),
        "pair": Permutation(2),
    }
)


def with_attributes(arrays):
    """Return the named tuple `arrays` with records whose fields are attributes, as in a kernel."""
    return arrays._make(array.view(np.recarray) if array.dtype.names else array for array in arrays)


def count_features(genes, encoding):
    features = Counter()
    for name, space, span in GENOME.variables:
        values = genes[span].tolist()
        if isinstance(space, Permutation) and encoding != Encoding.POSITION:
            tour = [-1, *values, -1] if encoding == Encoding.PATH else [*values, values[0]]
            features.update((name, *sorted(pair)) for pair in itertools.pairwise(tour))
        else:
            features.update(
                (name, isinstance(space, Subset) or -i, v) for i, v in enumerate(values)
            )
    return features


@pytest.mark.parametrize("encoding", Encoding)
def test_moves_are_valid_and_their_predictions_sum_the_changed_features(encoding):
    rng, state = np.random.default_rng(encoding), np.array([encoding], np.uint64)
    generator = with_attributes(moves.create_move_generator(GENOME.layout, 50))
    model = with_attributes(additive_model.create_objective_model(GENOME, DiscreteConfig(), 999))
    model.summary.encoding, model.summary.slope = encoding, 1
    model.terms[:] = rng.random(len(model.terms))
    genes = GENOME.sample(1, rng)[0].astype(np.int64)
    for _ in range(150):
        moves.draw_move(generator, genes, CONFIG, state)
        predicted, parent = additive_model.predict_move(model, generator, genes), genes.copy()
        moves.apply_move(generator, genes)
        moves.record_move(generator, generator.summary, 1.0)
        assert (GENOME.encode(GENOME.decode(genes[None])) == genes).all()
        length = additive_model.collect_features(model, generator.layout, (parent, genes), encoding)
        features, counts = model.changed[1 : 1 + length].reshape(-1, 2).T
        expected = count_features(genes, encoding)
        expected.subtract(count_features(parent, encoding))
        assert sorted(counts) == sorted(filter(None, expected.values()))
        assert predicted == pytest.approx(model.terms[features] @ counts, abs=1e-9)


def test_constraint_terms_give_the_change_in_values_and_penalty():
    rng = np.random.default_rng(0)
    terms, values = rng.integers(-3, 4, (9, 4)) * 1.0, np.array([1.0, -2, 0, 3])
    model = with_attributes(additive_model.create_constraint_model(values, terms, 2, 0.0))

    def compute_violations():
        return np.r_[values[:2].clip(0), abs(values[2:])]

    for old, new in rng.integers(0, 9, (40, 2)):
        before, expected = compute_violations(), values - terms[old] + terms[new]
        penalty, count = additive_model.replace_feature(model, (old, new), np.zeros(3, int), values)
        assert (values == expected).all()
        changes = (compute_violations() - before) / model.columns.scale
        assert penalty == pytest.approx(changes.sum(), abs=1e-6)
        assert count == np.count_nonzero(compute_violations()) - np.count_nonzero(before)
