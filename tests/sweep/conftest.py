from tracking.fixtures import own_environment, run, uri

__all__ = ["own_environment", "run", "uri"]
