import numpy as np

from bharal.validation import dataset


def test_random_split_follows_fraction_and_seed():
    training, held_out = dataset.split_randomly(np.arange(100), 0.2, seed=0)
    assert len(held_out) == 20
    assert sorted([*training, *held_out]) == list(range(100))
    assert held_out.tolist() != dataset.split_randomly(np.arange(100), 0.2, seed=1)[1].tolist()


def test_no_group_is_on_both_sides():
    groups = np.arange(200.0) % 10
    training, held_out = dataset.split_by_group(groups, 0.2, seed=0)
    assert len(held_out) == 40
    assert not set(groups[training]) & set(groups[held_out])


def test_the_latest_rows_are_held_out_whatever_the_order():
    times = np.random.default_rng(0).integers(0, 30, 200) * 1.0
    training, held_out = dataset.split_by_time(times, 0.2)
    assert times[training].max() < times[held_out].min()


def test_nothing_is_held_out_of_a_few_rows_or_one_group():
    assert len(dataset.split_randomly(np.arange(29), None, seed=0)[1]) == 0
    assert len(dataset.split_by_group(np.zeros(100), 0.2, seed=0)[1]) == 0
