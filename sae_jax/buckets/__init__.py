"""Folders in gs:// and s3:// buckets, used through a local copy."""
