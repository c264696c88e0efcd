"""Programs for those who work on blocksparse. They are no part of the package."""
