"""One line each for frameworks that build their own loaders."""
