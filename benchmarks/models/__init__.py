"""Whole networks on our kernels, beside the stock ones in OpenVINO, ONNX Runtime, PyTorch and Keras."""
