"""The core on a GPU beside PyTorch on cuDNN. Needs no TensorFlow."""
