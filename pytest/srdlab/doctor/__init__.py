"""srdlab doctor: what stands in the way of the model on this machine, or of a run on some hosts."""
