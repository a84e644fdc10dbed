"""The `classify` study."""
