"""The command line: absl flags in, messages and an exit status out."""
