"""srdlab conform: asks a card what only hardware can settle, and compares its answers with the model's.

On the card's host, runner runs probes/, which know of verbs and sysfs and nothing of the model. On the controller,
survey collects the answers, derive makes a profile of them, and compare sets them beside the model's.
"""
