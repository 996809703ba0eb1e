"""The model target: a fabric, and each node's sysfs and environment."""
