import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal.optimize.cache import EvaluationCache, hash_rows


@settings(max_examples=20)
@given(st.integers(0, 9999))
def test_cache_matches_a_dict(seed):
    rng, cache, expected = np.random.default_rng(seed), EvaluationCache(), {}
    for _ in range(12):
        genes = rng.integers(0, 12, (150, 3)).astype(float)
        rows = [tuple(row) for row in genes]
        assert cache.are_new(genes).tolist() == [row not in expected for row in rows]
        new_rows, scored_rows, keys = cache.register(genes)
        assert new_rows.tolist() == [
            index
            for index, row in enumerate(rows)
            if row not in expected and row not in rows[:index]
        ]
        assert dict(zip(scored_rows, keys[:, 0], strict=True)) == {
            index: expected[row] for index, row in enumerate(rows) if expected.get(row) is not None
        }
        inserted, values = new_rows[::2], rng.random((len(new_rows[::2]), 1))
        cache.insert(hash_rows(genes[inserted]), values, np.zeros(len(inserted)))
        expected |= dict.fromkeys(rows[index] for index in new_rows)
        expected |= {rows[index]: value for index, [value] in zip(inserted, values, strict=True)}
    assert cache.entry_count == len(expected)
    assert cache.scored_count == sum(value is not None for value in expected.values())
