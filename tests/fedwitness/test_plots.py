"""How a plot is laid out and exported."""

import io

import numpy as np
from PIL import Image

from fedwitness.reporting.plots import Curve, Curves, export_plots
from fedwitness.reporting.run_plots import run_plots
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.results import read_metrics
from fedwitness.runs.timeline import Timeline


def test_long_labels_and_a_long_title_stay_inside_the_picture():
    curves = [Curve(f"server.aggregator=trimmed-mean, seed={n:03}", {1: n * 1e7, 2: n}) for n in range(4)]
    title = "mean absolute error (lower is better) by server.aggregator, for data.partition.alpha = 0.5"
    plot = Curves("loss", title, curves, quantity="membership_inference_auditor_with_local_models")
    pixels = np.asarray(Image.open(io.BytesIO(plot.render("png"))))
    assert (pixels[:, [0, -1]] == 255).all() and (pixels[[0, -1]] == 255).all()


def test_an_export_has_labelled_axes_and_a_pdf_that_publishers_take(tmp_path):
    export_plots([plot := Curves("error", "Error", [Curve("a", {1: 2, 2: 1})], quantity="rmse")], tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"error.svg", "error.png", "error.pdf"}
    svg, pdf = (tmp_path / "error.svg").read_text(), (tmp_path / "error.pdf").read_bytes()
    assert ">rmse</text>" in svg and ">round</text>" in svg
    assert pdf.startswith(b"%PDF") and b"/FontFile2" in pdf and b"/Type3" not in pdf and pdf == plot.render("pdf")


def test_the_clients_mean_accuracy_is_never_drawn_as_the_models(clean_run):
    timeline = Timeline.read(folder := RunFolder(clean_run.folder))
    plots = run_plots(timeline, read_metrics(folder), None)
    model, claims = plots[0].curves
    assert (model.label, model.values[2], model.is_context) == ("the global model", clean_run.accuracy, False)
    assert claims.is_context and claims.values[2] == clean_run.metrics[1]["reported_test_accuracy"]
    assert all(plot.quantity for plot in plots)

    from_the_ledger_alone = run_plots(timeline, {}, None)[0]
    assert from_the_ledger_alone.title == "Accuracy of the clients' own models, not of the global model"
    assert "#0072b2" not in from_the_ledger_alone.render("svg").decode()
