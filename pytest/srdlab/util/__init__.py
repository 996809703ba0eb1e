"""Errors, users' values and files, and where the package's parts are. Nothing here knows of RDMA."""
