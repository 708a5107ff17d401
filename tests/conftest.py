import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from calibrant._cli import main

pytest_plugins = ["databases"]

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """The directory of real data that CALIBRANT_DATA names."""
    if not os.environ.get("CALIBRANT_DATA"):
        pytest.skip("CALIBRANT_DATA is not set")
    return Path(os.environ["CALIBRANT_DATA"]).resolve()


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status != 2, self.err
        return json.loads(self.out)

    def assert_usage_error(self, *words):
        assert self.status == 2, self.out
        assert "Traceback" not in self.err
        assert self.out == ""
        for word in words:
            assert word in self.err


@pytest.fixture
def run(capsys):
    """Run the command line in this process."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_command


def pytest_sessionfinish(session):
    """In CI, a missing dependency must not pass as a skip."""
    skipped = session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped", [])
    if os.environ.get("CALIBRANT_NO_SKIPS") and any(
        "GPU" not in r.longrepr[2] and "TabICL" not in r.longrepr[2] for r in skipped
    ):
        session.exitstatus = 1
