"""The measurements behind docs/learn.md."""
