"""Deterministic simulation: draw a plan from a seed, play it in lockstep, judge it, and shrink what fails."""
