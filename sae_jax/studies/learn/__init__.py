"""The `learn` study."""
