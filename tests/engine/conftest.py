from tests.loopback_store import bucket  # noqa: F401
