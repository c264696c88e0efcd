"""Whole networks after `sparsify`, beside the stock ones in OpenVINO, ONNX Runtime, PyTorch and Keras."""
