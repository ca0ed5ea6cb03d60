from tests.runtime.conftest import fleet  # noqa: F401
