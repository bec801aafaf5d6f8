"""`fast_transforms`: runs of known stages as one pass over the pixels, with the same bits."""
