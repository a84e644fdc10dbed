"""The `map` study."""
