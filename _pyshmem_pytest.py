"""The entry point of the pytest plugin, which every pytest loads wherever pyshmem is installed.

It lies outside the package because importing that claims the launcher's rank for the process, and a project
that does not use pyshmem must not notice it.
"""

import os
import sys
from collections.abc import Generator

import pytest

_PLUGIN = "pyshmem-lockstep"


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    _start_if_used(config)


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, object, None]:
    yield
    _start_if_used(collector.config)  # A file of tests may be the first to import pyshmem.


def _start_if_used(config: pytest.Config) -> None:
    if ("pyshmem" in sys.modules or "_PYSHMEM_RUN" in os.environ) and not config.pluginmanager.has_plugin(
        _PLUGIN
    ):
        from pyshmem._base import launcher

        if launcher.size() not in (None, 1) and (rank := launcher.rank()) is not None:
            from pyshmem._tools.pytest_plugin import Lockstep

            config.pluginmanager.register(Lockstep(config, int(rank)), _PLUGIN)
