"""The forward pass: packing rows into a prefix tree, attention over it, and the output head."""
