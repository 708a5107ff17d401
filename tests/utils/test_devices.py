"""Torch tensors give the same results as NumPy arrays, and are reduced on their device."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from samples import make_binary, make_multiclass

import calibrant as cb
from calibrant._utils.arrays import is_on_device

torch = pytest.importorskip("torch")

DISTRIBUTED_WORKER = """
import sys, numpy as np, torch, torch.distributed as dist, calibrant as cb
rank, directory = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=f"file://{directory}/store", rank=rank, world_size=2)
data = np.load(f"{directory}/data.npz")
local = cb.Accumulator().update(torch.tensor(data["probs"][rank::2]), torch.tensor(data["y"][rank::2]))
accumulators = [None] * dist.get_world_size()
dist.all_gather_object(accumulators, local)
merged = cb.Accumulator()
for accumulator in accumulators:
    merged.merge(accumulator)
print(merged.ece(), merged.calibration_error().estimate)
dist.destroy_process_group()
"""


@pytest.fixture(params=["cpu", "simulated", "cuda"])
def device(request, monkeypatch):
    """A torch device name. With "simulated", CPU tensors take the code path of GPU tensors."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "simulated":
        monkeypatch.setattr("calibrant._utils.arrays.is_on_device", lambda tensor: True)
        monkeypatch.setattr(torch.Tensor, "__array__", lambda *args, **kwargs: pytest.fail("NumPy read a tensor"))
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def deterministic_mode():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def compute_metrics(scores, labels, logits):
    options, weights = {"logits": logits}, np.linspace(0.5, 2, len(labels))
    accumulator = cb.Accumulator(**options).update(scores, labels, sample_weight=weights)
    values = [metric(scores, labels, **options) for metric in (cb.ece, cb.smooth_ece, cb.brier_score, cb.log_loss)]
    for notion in ("top-label", "class-wise"):
        result = cb.calibration_error(scores, labels, notion=notion, sample_weight=weights, **options)
        values += [result.estimate, result.pvalue, accumulator.ece(notion=notion)]
    return values


@pytest.mark.parametrize("n_classes", [2, 5, 40])
@pytest.mark.parametrize("logits", [False, True])
def test_public_api_with_tensors_matches_numpy(device, n_classes, logits):
    probs, y, _ = make_multiclass(1500, n_classes)
    scores, weights = np.log(probs) if logits else probs, np.linspace(0, 2, 1500)
    tensor, labels = torch.tensor(scores, device=device, requires_grad=True), torch.tensor(y, device=device)
    options = {"logits": logits, "sample_weight": weights}
    for notion in ("top-label", "class-wise"):
        for metric in (cb.ece, cb.mce, cb.smooth_ece, cb.brier_score, cb.log_loss):
            expected = metric(scores, y, notion=notion, **options)
            assert metric(tensor, labels, notion=notion, **options) == pytest.approx(expected)
    expected = cb.ece(scores, y, strategy="quantile", **options)
    assert cb.ece(tensor, labels, strategy="quantile", **options) == pytest.approx(expected)
    expected = cb.calibration_error(scores, y, **options).estimate
    assert cb.calibration_error(tensor, labels, **options).estimate == pytest.approx(expected, rel=1e-3)

    actual = cb.Accumulator(logits=logits).update(tensor, labels, sample_weight=weights)
    expected = cb.Accumulator(logits=logits).update(scores, y, sample_weight=weights)
    assert actual.ece(notion="class-wise") == pytest.approx(expected.ece(notion="class-wise"))
    assert actual.log_loss() == pytest.approx(expected.log_loss())
    assert actual.calibration_error().estimate == pytest.approx(expected.calibration_error().estimate, rel=1e-3)

    for cls in (cb.TemperatureScaling, cb.Calibrator, cb.IsotonicCalibration):
        expected = cls(logits=logits).fit(scores, y).predict_proba(scores)
        assert cls(logits=logits).fit(tensor, labels).predict_proba(tensor) == pytest.approx(expected, abs=1e-4)
    assert cb.report(tensor, labels, logits=logits).to_dict()["n"] == 1500


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_metrics_in_half_precision_match_float64(device, dtype):
    probs, y, _ = make_multiclass(4 * 20 * 30, 6)
    y[::9] = 255
    images = torch.tensor(probs, device=device).reshape(4, 20, 30, 6).permute(0, 3, 1, 2).to(dtype)
    accumulator = cb.Accumulator(ignore_label=255).update(images, torch.tensor(y, device=device).reshape(4, 20, 30))
    assert accumulator.brier_score() == pytest.approx(cb.brier_score(probs, y, ignore_label=255), abs=1e-3)
    at_bin_edge = torch.tensor([0.65, 0.7], dtype=dtype, device=device)
    assert cb.ece(at_bin_edge, [1, 0], bins=10) == pytest.approx(0.525, abs=0.01)


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_metrics_under_autocast_are_unchanged(device, logits, dtype):
    probs, y, _ = make_multiclass(20_000, 12, slope=1)
    scores = torch.tensor(np.log(probs) if logits else probs, dtype=torch.float32, device=device)
    expected = compute_metrics(scores, y, logits)
    with torch.autocast(device, dtype):
        assert compute_metrics(scores, y, logits) == pytest.approx(expected, rel=1e-9)


def test_metrics_in_deterministic_mode_are_reproducible(device, deterministic_mode):
    probs, y, _ = make_multiclass(20_000, 12)
    first, second = (compute_metrics(torch.tensor(probs, device=device), y, logits=False) for _ in range(2))
    assert first == second == pytest.approx(compute_metrics(probs, y, logits=False))


def test_is_on_device_for_mps_returns_false():
    assert not is_on_device(SimpleNamespace(device=torch.device("mps", 0)))
    assert is_on_device(SimpleNamespace(device=torch.device("cuda", 1)))


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN probability at row 1"), (0.1, "sum to 0.6")])
def test_ece_with_invalid_tensor_raises_value_error(device, value, message):
    with pytest.raises(ValueError, match=message):
        cb.ece(torch.tensor([[0.5, 0.5, 0], [0.5, value, 0]], device=device), [0, 1])


def test_metrics_on_device_transfer_less_than_the_input(device, monkeypatch):
    transfer_sizes, to_numpy = [], torch.Tensor.numpy

    def record_transfer(tensor, **kwargs):
        transfer_sizes.append(tensor.numel())
        return to_numpy(tensor, **kwargs)

    monkeypatch.setattr("calibrant._utils.arrays.is_on_device", lambda tensor: True)
    monkeypatch.setattr(torch.Tensor, "numpy", record_transfer)
    logits, y = torch.randn(60_000, 20, device=device), torch.randint(20, (60_000,), device=device)
    cb.Accumulator(logits=True, notions=["top-label", "class-wise"]).update(logits, y)
    for metric in (cb.ece, cb.brier_score, cb.log_loss, cb.mce):
        metric(logits, y, logits=True)
    cb.calibration_error(logits, y, logits=True, notion="class-wise")
    assert 0 < sum(transfer_sizes) < logits.numel()


def test_accumulator_merged_across_ranks_matches_single_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    probs, y, _ = make_binary()
    np.savez(tmp_path / "data.npz", probs=probs, y=y)
    commands = [[sys.executable, "-c", DISTRIBUTED_WORKER, str(rank), tmp_path] for rank in (0, 1)]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    expected = [cb.ece(probs, y), cb.calibration_error(probs, y).estimate]
    for output in [worker.communicate(timeout=120)[0] for worker in workers]:
        assert [*map(float, output.split()[-2:])] == pytest.approx(expected)
