from tests.opencode.conftest import bill, box, empty_home

__all__ = ["bill", "box", "empty_home"]
