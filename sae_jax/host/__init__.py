"""What this machine gives a job: cores, memory and a folder for caches."""
