"""Time calls on CUDA tensors, the same calls on a copy in host memory, and torchmetrics on the device.

python benchmarks/gpu.py
"""

from functools import partial

import torch
from torchmetrics.functional.classification import multiclass_calibration_error

import calibrant as cb
from calibrant._bench.timing import measure_median_time

CALLS = {
    "ece": partial(cb.ece, logits=True),
    "log_loss": partial(cb.log_loss, logits=True),
    "calibration_error, top-label": partial(cb.calibration_error, logits=True, notion="top-label"),
    "Accumulator.update, top-label": lambda *data: cb.Accumulator(logits=True, notions="top-label").update(*data),
    "torchmetrics' ECE": lambda logits, y: float(multiclass_calibration_error(logits, y, logits.shape[1])),
}


def measure_milliseconds(call):
    call()
    return 1000 * measure_median_time(call, 0.5)


def main():
    print(torch.cuda.get_device_name(), "| shape | on the device, ms | copied to the host first, ms")
    for n, k in ((256, 10), (50_000, 1000), (4_000_000, 20), (40_000, 10_000)):
        logits = 3 * torch.randn(n, k, device="cuda")
        y = torch.multinomial((0.8 * logits).softmax(dim=1), 1)[:, 0]
        for name, call in CALLS.items():
            on_device = measure_milliseconds(partial(call, logits, y))
            copied = measure_milliseconds(lambda call=call, logits=logits, y=y: call(logits.cpu(), y.cpu()))
            print(f"{name} | {n:,} x {k:,} | {on_device:.3g} | {copied:.3g}", flush=True)


if __name__ == "__main__":
    main()
