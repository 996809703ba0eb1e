"""Run, break and debug AWS EFA software without EFA hardware.

Nothing is imported here: pytest loads this package's plugin in every project that has it installed.
"""
