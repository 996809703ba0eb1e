"""srdlab bench: contenders that run in turn, and their figures beside the goals."""
