import pytest

# One worker runs them all, and whichever comes first may have to build the servers.
STACK = [pytest.mark.stack, pytest.mark.xdist_group("stack"), pytest.mark.timeout(3600)]
