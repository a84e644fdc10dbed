"""Run folders and saved models: arrays and JSON, written by atomic rename."""
