"""The rxe target: soft-RoCE, on this host or in a guest."""
