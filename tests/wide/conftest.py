from tests.lab.conftest import cell, cluster, driver, pytest_runtest_setup, running  # noqa: F401
