"""Devices, processes, hashing and text. Importing the package does not import torch."""
