"""The suite's pytest plugin: `pytest -p samestep.compat_tests.plugin`."""

pytest_plugins = ["samestep.compat_tests.runner.plugin"]
