import pytest


@pytest.fixture(scope="module", autouse=True)
def _only_the_tests_own_cluster(no_ray):
    pass
