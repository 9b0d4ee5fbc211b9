"""The archive, against a plain dictionary keyed by skeleton hash."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal.formula.search.archive import BIN_COUNT, CELLS_PER_BIN, allocate_archive, merge_elites

DESCRIPTORS = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 9)), min_size=1, max_size=60)


@settings(max_examples=30)
@given(descriptors=DESCRIPTORS, seed=st.integers(0, 99))
def test_each_bin_keeps_the_best_program_of_its_best_skeletons(descriptors, seed):
    archive, candidates = allocate_archive(1), allocate_archive(1, len(descriptors))
    entries = candidates.entries
    entries["complexity_bin"], entries["skeleton_hash"] = np.transpose(descriptors)
    entries["node_count"] = 1
    all_lengths = np.random.default_rng(seed).permutation(2 * len(entries)).reshape(-1, 2)
    entries["description_lengths"] = all_lengths
    merge_elites(archive, candidates)

    cells = archive.entries.reshape(2, BIN_COUNT, CELLS_PER_BIN)
    for archive_index in (0, 1):
        for complexity_bin in range(3):
            expected = {}
            for entry in entries[entries["complexity_bin"] == complexity_bin]:
                key, length = entry["skeleton_hash"], entry["description_lengths"][archive_index]
                expected[key] = min(expected.get(key, np.inf), length)
            lengths = cells[archive_index, complexity_bin]["description_lengths"][:, archive_index]
            actual = sorted(lengths[np.isfinite(lengths)])
            assert actual == sorted(expected.values())[:CELLS_PER_BIN]
    assert archive.get_best_entry()["description_lengths"][0] == all_lengths[:, 0].min()
