"""What keeps the suite quick: the order of its files, and less work on the side."""

import gc

import pytest

# The slowest files go first, so that the workers end together. A kernel that two
# processes need at the same time is compiled by both, so the first two files share few
# kernels, and those that start other processes on the whole package come after them.
FIRST = [
    "test_network_settings.py",
    "test_cleaning.py",
    "test_cache.py",
    "test_network_dispersion.py",
    "test_patches.py",
    "test_network_exact_step.py",
    "test_inputs.py",
    "test_anomalies.py",
    "test_network_default.py",
    "test_hmm_long.py",
    "test_network_tracking.py",
    "test_common.py",
    "test_properties.py",
    "test_storage.py",
    "test_dask.py",
    "test_examples.py",
    "test_limits.py",
    "test_docs.py",
    "test_learning.py",
    "test_model_selection.py",
    "test_threads.py",
]
# Imports and the compiler make millions of objects, which the collector would visit
# again and again.
YOUNG_OBJECTS = 20_000


def pytest_configure():
    gc.set_threshold(YOUNG_OBJECTS)


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(FIRST)}
    items.sort(key=lambda item: places.get(item.path.name, len(FIRST)))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="module")
def quiet_dask():
    """Keep a cluster from watching itself many times a second."""
    import dask

    settings = {
        "distributed.admin.system-monitor.interval": "1 minute",
        "distributed.admin.tick.interval": "1 second",
        "distributed.worker.memory.monitor-interval": "1 minute",
        "distributed.worker.preload": [f"import gc; gc.set_threshold({YOUNG_OBJECTS})"],
        "distributed.worker.profile.enabled": False,
    }
    with dask.config.set(settings):
        yield
