import io
import json

import numpy as np
import pandas as pd
import pytest

FAST = "--evaluations", "3000"


@pytest.fixture(autouse=True)
def frame(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.choice(["S", "M", "L", "XL"], 200)})
    frame["grade"] = np.where(frame["size"].isin(["L", "XL"]), 3, 1)
    frame["<b>days"] = 6 * frame.grade + rng.integers(0, 8, 200)
    frame.to_csv(tmp_path / "t.csv", index=False)
    return frame


def test_whole_number_measurement_gets_means_scores_and_a_report(bharal, frame, tmp_path):
    options = "--ignore=grade", "--ordered=size=s,M,L,XL", "--save=m.json", "--report=r.html"
    result = bharal("rules", "t.csv", *options, "--json", *FAST)
    summary = json.loads(result.out)
    assert "looks like a measurement" in result.err
    assert summary["rules"][0]["conditions"] in (["size <= M"], ["size >= L"])
    assert summary["test"]["rmse"] < 2.6 < 5 < summary["test"]["constant_rmse"]
    page = (tmp_path / "r.html").read_text()
    assert "&lt;b&gt;days" in page
    assert "<b>days" not in page

    predicted = pd.read_csv(io.StringIO(bharal("predict", "m.json", "t.csv", "--reason").out))
    assert np.allclose(predicted["<b>days"], 6 * frame.grade + 3.5, atol=0.6)
    assert predicted.reason.str.contains("IF size").all()
    for command in (("predict", "t.csv"), ("export", "3", "--to=sql")):
        rejected = bharal(command[0], "m.json", "--probability", *command[1:])
        assert (rejected.status, "no class probabilities" in rejected.err) == (2, True)


def test_options_overrule_the_kind_of_target(bharal):
    grade = "rules", "t.csv", "--target=grade", "--features=size", *FAST
    assert "Confusion table" in bharal(*grade).out
    out = bharal(*grade, "--mean", "--test=t.csv").out
    assert all(text in out for text in ("grade = 3  [", "SD 0]", "200 held-out rows", "RMSE"))
    for option in ("--categorical=<b>days", "--class-weight=balanced"):
        assert "Confusion table" in bharal("rules", "t.csv", option, *FAST).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mean", "--positive=3"], "need classes"),
        (["--mean", "--target=size"], "size"),
        (["--ordered=size"], "size=S,M,L"),
        (["--ordered=size=S,M,L"], "omits the level 'XL'"),
        (["--ordered=width=S,M"], "no column 'width'"),
    ],
)
def test_invalid_option_exits_with_status_2(bharal, arguments, message):
    result = bharal("rules", "t.csv", *arguments)
    assert result.status == 2
    assert message in result.err
