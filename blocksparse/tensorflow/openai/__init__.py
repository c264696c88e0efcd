"""OpenAI's interface on our ops. Users import it as `blocksparse.conv` and `blocksparse.norms`."""
