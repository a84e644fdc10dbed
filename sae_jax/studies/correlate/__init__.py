"""The `correlate` study."""
