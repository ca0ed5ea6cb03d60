from tests.cli.conftest import outsider, shell, zygote
from tests.runtime.conftest import fleet

__all__ = ["fleet", "outsider", "shell", "zygote"]
