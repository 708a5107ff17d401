"""Exporters to ONNX, PyTorch and SQL. Each traces an `ExportSpec` and translates the recorded operations by name."""
