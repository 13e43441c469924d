"""DSSST1, the binary format of Cortex Training, on numpy alone."""
