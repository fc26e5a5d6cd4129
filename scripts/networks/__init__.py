"""Tessera's networks in Python: the table of layers, the file network.ini, and the same layers in PyTorch."""
