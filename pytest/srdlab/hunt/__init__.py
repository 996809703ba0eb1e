"""Deterministic simulation: draw a plan from a seed, play it, judge its record, and shrink a plan that fails."""
