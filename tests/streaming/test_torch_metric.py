"""`CalibrationMetric` with torchmetrics, Lightning, several ranks and `torch.compile`."""

import json
import subprocess
import sys

import matplotlib.pyplot
import numpy as np
import pytest
from samples import make_binary, make_multiclass

import calibrant as cb

torch, torchmetrics = pytest.importorskip("torch"), pytest.importorskip("torchmetrics")
from calibrant.torch import CalibrationMetric  # noqa: E402

PROBS, Y, _ = make_multiclass(600)
LOGITS, LABELS = torch.tensor(np.log(PROBS)).float(), torch.tensor(Y)

RANK_SCRIPT = """
import sys, torch, torch.distributed as dist
from calibrant.torch import CalibrationMetric
rank, (logits, labels) = int(sys.argv[1]), torch.load("data.pt")
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
values = []
for split in (250, 0):  # with split 0, rank 0 has no samples
    metric, shard = CalibrationMetric("brier_score", logits=True), slice(split, None) if rank else slice(split)
    metric.update(logits[shard], labels[shard])
    values.append(metric.compute().item())
print([*values, metric.result().n])
dist.destroy_process_group()
"""


def test_metric_in_collection_keeps_separate_state():
    members = {
        "error": CalibrationMetric("calibration_error", logits=True),
        "ece": CalibrationMetric("ece", logits=True),
        "class_wise": CalibrationMetric("ece", notion="class-wise", logits=True),
        "reference": torchmetrics.CalibrationError("multiclass", num_classes=4),
    }
    metrics = torchmetrics.MetricCollection(members)
    for logits, labels in zip(LOGITS.split(64), LABELS.split(64), strict=True):
        metrics.update(logits, labels)
    values = {name: value.item() for name, value in metrics.compute().items()}
    assert values["ece"] == pytest.approx(values["reference"], abs=1e-5)
    assert values["class_wise"] == pytest.approx(cb.ece(PROBS, Y, notion="class-wise"), abs=1e-5)
    assert values["error"] == pytest.approx(cb.calibration_error(PROBS, Y).estimate, abs=2e-3)


def test_forward_with_weights_and_padding_returns_batch_value_and_accumulates():
    probs, y, _ = make_binary(400)
    weights, y = 1.0 + y, np.where(probs < 0.1, -100, y)
    metric = CalibrationMetric("log_loss", ignore_label=-100)
    for batch in (slice(100), slice(100, None)):
        batch_value = metric(*(torch.tensor(array[batch]) for array in (probs, y, weights)))
        expected = cb.log_loss(probs[batch], y[batch], sample_weight=weights[batch], ignore_label=-100)
        assert batch_value.item() == pytest.approx(expected)
    assert metric.compute().item() == pytest.approx(cb.log_loss(probs, y, sample_weight=weights, ignore_label=-100))
    metric.reset()
    with pytest.raises(ValueError, match="no rows"):
        metric.result()


@pytest.mark.filterwarnings("ignore")
def test_metric_in_lightning_logs_epoch_value():
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.metrics = torchmetrics.MetricCollection({"ece": CalibrationMetric("ece", logits=True)})

        def validation_step(self, batch):
            self.metrics.update(*batch)
            self.log_dict(self.metrics)

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(LOGITS, LABELS), 64)
    assert trainer.validate(Model(), batches, verbose=False)[0]["ece"] == pytest.approx(cb.ece(PROBS, Y), abs=1e-5)


def test_compute_on_two_ranks_includes_all_samples(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.save((LOGITS, LABELS), tmp_path / "data.pt")
    command = [sys.executable, "-c", RANK_SCRIPT]
    processes = [subprocess.Popen([*command, rank], cwd=tmp_path, stdout=subprocess.PIPE) for rank in "01"]
    for process in processes:
        output = json.loads(process.communicate(timeout=120)[0].splitlines()[-1])
        assert output == pytest.approx([cb.brier_score(PROBS, Y)] * 2 + [600], abs=1e-5)


def test_forward_with_invalid_batch_keeps_earlier_samples():
    metric, probs, y = CalibrationMetric("ece", bins=2), torch.tensor([0.1, 0.4, 0.9]), torch.tensor([1, 0, 1])
    metric(probs, y)
    with pytest.raises(ValueError, match="NaN"):
        metric(probs * torch.nan, y)
    metric(probs, y)
    assert metric.result().n == 6 and metric.compute().item() == pytest.approx(0.2)


def test_update_and_forward_under_torch_compile_accumulate():
    metric = CalibrationMetric("brier_score", logits=True)

    @torch.compile(backend="eager")
    def run_step(logits, labels):
        metric.update(logits * 1, labels)
        return metric(logits, labels)

    expected = cb.brier_score(PROBS, Y)
    assert run_step(LOGITS, LABELS).item() == pytest.approx(expected, abs=1e-6)
    assert (metric.result().n, metric.compute().item()) == (1200, pytest.approx(expected, abs=1e-6))


def test_state_after_module_cast_keeps_precision():
    generator = torch.Generator().manual_seed(0)
    logits, labels = torch.randn(300, 1000, generator=generator), torch.randint(1000, (300,), generator=generator)
    model = torch.nn.ModuleDict({"metric": CalibrationMetric("log_loss", logits=True)})
    model.metric.update(logits[:200], labels[:200])
    model.to(torch.bfloat16).metric.set_dtype(torch.float16).update(logits[200:], labels[200:])
    assert model.metric.compute().item() == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item())


def test_log_loss_with_float64_score_near_one_is_finite():
    metric, probability = CalibrationMetric("log_loss"), 1 - 2.0**-50
    metric.update(torch.tensor([0.5], dtype=torch.float32), torch.tensor([1]))
    metric.update(torch.tensor([probability], dtype=torch.float64), torch.tensor([0]))
    assert metric.compute().item() == pytest.approx(51 * np.log(2) / 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_ece_in_every_dtype_matches_function(dtype):
    probs, labels = (torch.arange(600) % 20 / 20).to(dtype), LABELS % 2
    assert CalibrationMetric("ece", bins=10)(probs, labels).item() == pytest.approx(cb.ece(probs, labels, bins=10))


def test_plot_without_arguments_shows_computed_value():
    matplotlib.use("agg")
    metric = CalibrationMetric("ece", logits=True)
    metric.update(LOGITS, LABELS)
    figure, axes = metric.plot()
    assert axes.lines[0].get_ydata()[0] == pytest.approx(cb.ece(PROBS, Y), abs=1e-5)
    matplotlib.pyplot.close(figure)
