"""The `features` study."""
