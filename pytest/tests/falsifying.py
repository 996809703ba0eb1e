"""Falsifying the record of a hunt's run, to show that a rule of the checker can fire."""

from dataclasses import replace

from srdlab.hunt.checker import judge


def changed(kind, step, /, **changes):
    return lambda event: [event._replace(**changes) if (event.kind, event.step) == (kind, step) else event]


def repeated(kind, step, times):
    return lambda event: [event._replace() for _ in range(times if (event.kind, event.step) == (kind, step) else 1)]


def verdict(record, *falsifications):
    """What the checker finds once the events are falsified, or None."""
    events = record.events
    for falsify in falsifications:
        events = [each for event in events for each in falsify(event)]
    finding = judge(replace(record, events=events))
    return finding and finding.what
