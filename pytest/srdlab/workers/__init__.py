"""Endpoints, buffers and operations as a scenario sees them. Each lives in a worker process on its node."""
