import pytest

from tectum.runtime.settings import DEFAULT_MODEL
from tests.support.server import serving


@pytest.fixture(scope="package")
def server():
    with serving(DEFAULT_MODEL) as server:
        yield server
