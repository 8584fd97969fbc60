import pytest

from tests.stored_runs import gcs_server


@pytest.fixture(scope="module")
def new_uri():
    with gcs_server() as new_uri:
        yield new_uri


@pytest.fixture(params=["disk", "gcs"])
def output_dir(request, project, new_uri):
    return f"output_dir={new_uri() if request.param == 'gcs' else project / 'run'}"
