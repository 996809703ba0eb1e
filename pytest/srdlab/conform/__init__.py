"""srdlab conform: asks a card what only hardware can settle, and compares its answers with the model's.

On the card's host, runner.py runs probes/, which use verbs and sysfs and nothing of the model. On the controller,
results.py collects the answers, derive.py makes a profile of them, and compare.py sets them beside the model's.
"""
