"""The WSOL evaluation protocol (Choe et al. 2020) and VOC AP in NumPy, without importing torch."""
