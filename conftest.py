import pytest

import tests  # noqa: F401  (doctests need the same settings)


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_programs():
    """Thousands of compiled programs would exhaust the process's memory maps."""
    import jax  # JAX reads its settings when it is imported.

    yield
    jax.clear_caches()
