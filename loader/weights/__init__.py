"""The bytes of tensors: which to store, and how they travel between files and devices."""
