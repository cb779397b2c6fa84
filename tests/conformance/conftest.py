def pytest_configure(config):
    # These tests import the suite's modules, but do not load its plugin.
    config.addinivalue_line("markers", "needs: the suite's")
    config.addinivalue_line("markers", "several_ranks: the suite's")
