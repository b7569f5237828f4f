from tests.lab.conftest import (  # noqa: F401
    cell,
    cluster,
    driver,
    new_cell,
    pytest_runtest_setup,
    running,
    system,
    two_nodes,
)
