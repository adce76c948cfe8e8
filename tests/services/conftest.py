import pytest

from tests.support import services


@pytest.fixture
def replicas(make_pool, tmp_path):
    return lambda size, **options: make_pool(
        services.backend(tmp_path), size=size, **{"capacity": 8, **options}
    )
