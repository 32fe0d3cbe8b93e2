from tests.core.conftest import warnings  # noqa: F401
from tests.ledger.conftest import any_ledger, path, server, shared_ledger  # noqa: F401
from tests.production.conftest import service  # noqa: F401
from tests.run.conftest import notes, run  # noqa: F401
