from tracking.fixtures import dead_server, own_environment, run, uri

__all__ = ["dead_server", "own_environment", "run", "uri"]
