"""What users describe: the wire protocol's names, faults, device profiles, instances and a run's options."""
