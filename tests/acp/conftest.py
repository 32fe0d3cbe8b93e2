from tests.opencode.conftest import bill, box, empty_home, sink

__all__ = ["bill", "box", "empty_home", "sink"]
