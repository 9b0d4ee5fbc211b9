from xml.etree import ElementTree

import hostile
import numpy as np
import pytest
from matplotlib.figure import Figure

import bharal


def test_every_model_renders_as_well_formed_html():
    front = bharal.minimize(
        lambda x: (x["<a>"], -x["<a>"]), {"<a>": bharal.Real(0, 1)}, max_evaluations=60
    )
    for model in (
        *hostile.generate_random_formulas(21),
        hostile.create_rule_list()[0],
        hostile.create_circuit()[0],
        front,
    ):
        tree = ElementTree.fromstring(f"<div>{model._repr_html_().replace('<wbr>', '')}</div>")
        assert tree.find(".//math") is not None or tree.find("table") is not None


def test_plots_draw_data_on_supplied_axes():
    X = np.random.default_rng(0).uniform(1, 2, (50, 2))
    formula = bharal.SymbolicRegressor(max_evaluations=5000).fit(X, y := X[:, 0] * X[:, 1]).formula_
    first, second = Figure().subplots(2)
    assert bharal.plots.predictions(formula, X, y, ax=first) is first
    points = first.collections[0].get_offsets()
    assert sorted(points[:, 1]) == pytest.approx(sorted(y))
    grid, mean = bharal.plots.effect(formula, X, "x0", ax=second).lines[-1].get_data()
    assert mean == pytest.approx(grid * X[:, 1].mean())


@pytest.mark.heavy
def test_progress_bar_is_shown_in_notebook():
    import nbclient
    import nbformat

    source = "import bharal\nbharal.minimize(sum, [(0, 1)] * 9, max_time=2)"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    client, messages = nbclient.NotebookClient(notebook), []
    process = client.process_message
    client.process_message = lambda message, *rest: (
        messages.append(str(message["content"])),
        process(message, *rest),
    )[1]
    outputs = client.execute().cells[0].outputs
    assert any("<progress" in message for message in messages)
    assert "<table" in outputs[-1].data["text/html"]
