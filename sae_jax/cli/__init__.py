"""The command line: absl flags in, messages and an exit status out."""

owns_process = False
"""Whether this process runs one command and nothing else, which makes some shortcuts safe."""
