"""The scenario suite. Each test_*.py is a group; `srdlab test` runs them, and so does `pytest --pyargs`."""
