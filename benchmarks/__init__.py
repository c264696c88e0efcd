"""Times the Keras layers beside the best that TensorFlow and PyTorch offer. Run `python -m benchmarks --help`."""
