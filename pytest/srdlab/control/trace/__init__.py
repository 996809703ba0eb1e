"""Recorded runs: reading the pcapng files that sim/trace/ writes, and drawing them."""
