"""The model's control API in Python: a fabric, its state, taps, the hang report and traces."""
