"""Where nodes run: one interface (testbed.py) and one factory (factory.py) over the model, hardware and soft-RoCE."""
