from tests.doctor.conftest import doctor

__all__ = ["doctor"]
