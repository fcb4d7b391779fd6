"""Each job runs once, for all the tests that look at it."""

import functools

import pytest

from tests.distributed import cluster

# By engine: the devices of each process, and the scenes for `make test`.
USUAL = {
    "mirrored": (4, "bad_device"),
    "workers": (1, "healthy bad_device by_time death"),
    "model_parallel": (4, "healthy bad_device drift"),
}
ON_ALL = "normalized bad_share drift_in_diff nan_gradient nan_in_last_share"
ON_TENSORFLOW = f"{ON_ALL} drift own_step scaled"
THOROUGH = {
    "mirrored": (4, f"{ON_TENSORFLOW} healthy one_device synchronized empty_share"),
    "workers": (1, f"{ON_TENSORFLOW} own_names profiled bad_arguments plain_death"),
    "model_parallel": (4, f"{ON_ALL} one_device"),
    "data_parallel": (8, f"{ON_ALL} healthy bad_device drift groups"),
}


@pytest.fixture(scope="session")
def played(tmp_path_factory):
    """Gives the `Scene` of an engine."""

    @functools.cache
    def job(engine, devices, scenes):
        folder = tmp_path_factory.mktemp(engine)
        cluster.run(engine, folder, scenes.split(), devices)
        return folder

    def scene(engine, name):
        is_usual = name in USUAL.get(engine, (0, ""))[1].split()
        devices, scenes = (USUAL if is_usual else THOROUGH)[engine]
        return cluster.Scene(job(engine, devices, scenes), name, engine, devices)

    return scene


def pytest_generate_tests(metafunc):
    """A test that `looks_at` scenes runs on each engine that plays them."""
    if names := getattr(metafunc.function, "scenes", None):
        cases = [
            pytest.param((engine, name), marks=mark, id=f"{name}-{engine}")
            for jobs, mark in ((USUAL, pytest.mark.slow), (THOROUGH, pytest.mark.thorough))
            for engine, (_, scenes) in jobs.items()
            for name in names
            if name in scenes.split()
        ]
        assert cases
        metafunc.parametrize("scene", cases, indirect=True)


@pytest.fixture
def scene(request, played):
    return played(*request.param)
