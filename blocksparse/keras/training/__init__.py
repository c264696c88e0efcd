"""The callbacks that prune or move blocks during `fit`, and `recover`."""
