"""srdlab bench: runs providers in turn, and compares their figures with the goals."""
