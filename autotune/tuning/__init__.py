"""`tune`: trials before training, for one rank and for several."""
