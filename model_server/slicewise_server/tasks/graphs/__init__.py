"""Saved graphs: torch.export, TorchScript and ONNX."""
