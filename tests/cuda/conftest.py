import functools

import pytest


@pytest.fixture(scope="session")
def hollow(tmp_path_factory):
    """The folder of a checkpoint with a published model's sizes, and with all of its layers or only a few."""
    from tests.support.nullcuda.hollow import hollow as write

    return functools.cache(
        lambda model, layers=None, packing=None: write(
            tmp_path_factory.mktemp("hollow"), model, layers, packing=packing
        )
    )
