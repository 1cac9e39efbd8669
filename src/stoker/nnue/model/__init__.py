"""The network: its features, its architecture and its modules."""
