"""Hypothesis's profiles: `quick` tries the same few inputs in every run, and `make fuzz` picks `long`."""

from hypothesis import HealthCheck, settings

UNTIMED = settings(settings.get_profile("default"), deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("quick", UNTIMED, max_examples=60, derandomize=True, database=None)
settings.register_profile("long", UNTIMED, max_examples=2000, print_blob=True)


def pytest_configure(config):
    settings.load_profile(config.getoption("hypothesis_profile") or "quick")
