import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from jobs import X, Y

from bharal import RuleClassifier
from bharal.rules.search import RuleSearch

pytestmark = pytest.mark.filterwarnings("ignore:Resuming")

LABELS = np.digitize(Y, [0.8, 1.5])


def fit_classifier(path, evaluations=30_000):
    return RuleClassifier(max_evaluations=evaluations, checkpoint=path).fit(X, LABELS)


def read_saved_rules(path):
    [run] = json.loads(gzip.decompress(path.read_bytes()))["runs"].values()
    return run["lasting"]["results"]["rules"]


def test_version_1_checkpoint_restores_its_list(tmp_path, monkeypatch):
    path = tmp_path / "run"
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "rules-v1.checkpoint", path)
    monkeypatch.delattr(RuleSearch, "step")
    rules = fit_classifier(path).rules_.rules
    assert [(" AND ".join(map(str, rule.conditions)), rule.coverage) for rule in rules] == [
        ("x0 > 2.4 AND x1 > 2.3", 23),
        ("x0 > 2.2 AND x1 > 1.2", 61),
        ("x1 <= 1.5", 26),
        ("x0 <= 1.7 AND x1 <= 2.3", 23),
        ("x0 > 1.28 AND x1 > 2.04", 46),
        ("", 21),
    ]


def test_new_revision_resumes_from_the_saved_list(tmp_path, monkeypatch):
    first = fit_classifier(path := tmp_path / "run")
    saved_rules = read_saved_rules(path)
    monkeypatch.setattr(RuleSearch, "revision", RuleSearch.revision + 1)
    assert fit_classifier(path).rules_.rules == first.rules_.rules
    assert read_saved_rules(path) == saved_rules
    history = fit_classifier(path, 32_000).history_
    assert history[: len(first.history_)] == first.history_
    assert history[-1].evaluations == 32_000
    assert history[-1].best <= first.history_[-1].best + 1e-9
