import importlib
import pkgutil

import pytest
from hypothesis import settings

import gpuclaim

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

PARENTS_OF_STATE = ("/run/", "/tmp/", "/var/lib/", "/var/log/")
PACKAGES_WITH_STATE = ("gpuclaim.claims", "gpuclaim.schedulers", "gpuclaim.user_claims")
PACKAGES_WITH_STATE += ("gpuclaim.node.withheld",)


@pytest.fixture(autouse=True, scope="session")
def _state_folder(tmp_path_factory):
    """Rendering a Grid Engine script saves the environment, which must not go to the real home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A folder that stands for / in the paths of gpuclaim's ledgers, history and log."""
    for parent in PARENTS_OF_STATE:
        (tmp_path / parent.strip("/")).mkdir(parents=True)
    for found in pkgutil.walk_packages(gpuclaim.__path__, "gpuclaim."):
        if found.name.startswith(PACKAGES_WITH_STATE):
            module = importlib.import_module(found.name)
            for name, value in list(vars(module).items()):
                if name.isupper() and str(value).startswith(PARENTS_OF_STATE):
                    monkeypatch.setattr(module, name, f"{tmp_path}{value}")
    return tmp_path
