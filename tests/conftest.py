import gc
import os
import uuid

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.framework_jobs import start_job_server
from tests.support.minio import MinioServer, isolate_environment
from tests.support.proxy import FaultProxy

isolate_environment()
settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=2000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True, scope="session")
def isolated_cache_directory(tmp_path_factory):
    os.environ["FEEDLINE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    with MinioServer(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def minio(minio_server, monkeypatch):
    """The server, with its endpoint and keys in the environment."""
    for name, value in minio_server.environment.items():
        monkeypatch.setenv(name, value)
    return minio_server


@pytest.fixture
def bucket_url(minio):
    return f"s3://test/{uuid.uuid4().hex}"


@pytest.fixture
def proxy(minio):
    with FaultProxy(minio.endpoint) as running_proxy:
        yield running_proxy


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        if "minio_server" in item.fixturenames and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("minio"))
        elif uses_frameworks(item):
            item.add_marker(pytest.mark.xdist_group("frameworks"))


def uses_frameworks(item):
    """These tests run in one process, because each process spends seconds on importing the training frameworks."""
    return any(name in item.nodeid for name in ("tests/integrations/", "test_fine_tune.py", "frameworks.md"))


def pytest_collection_finish(session):
    gc.freeze()  # later collections, here and in forked workers, then skip the imported libraries
    if any(map(uses_frameworks, session.items)):
        start_job_server()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("requires CUDA, but torch.cuda.is_available() is False")
