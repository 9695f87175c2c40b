import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

from runyard.base.console import notice_once  # noqa: E402

from support import Runyard  # noqa: E402

pytest_plugins = ["support.cluster_fixtures"]

# A suite that is started in the background or with nohup would hand these on as ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The reference data and files, which are not part of the repository."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"{folder} is missing, and CI may not skip the tests that need it")
        pytest.skip("needs the reference files in ../shared")
    return folder


@pytest.fixture(autouse=True)
def nothing_said_yet():
    """What a test sees printed must not depend on the tests that ran before it in this process."""
    notice_once.cache_clear()


@pytest.fixture
def runyard(tmp_path):
    driver = Runyard(tmp_path, tmp_path / "cache")
    yield driver
    driver.close()


@pytest.fixture
def no_route(runyard):
    """Keeps clients such as W&B's off the network, whatever their mode."""
    isolated = [shutil.which("unshare") or "unshare", "--map-root-user", "--net"]
    isolated += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]  # older clients talk over loopback
    if not os.environ.get("CI") and (not shutil.which("unshare") or subprocess.call([*isolated, "true"])):
        pytest.skip("needs a network namespace")
    plain = runyard.command
    runyard.command = lambda *arguments: [*isolated, *plain(*arguments)]
    runyard.env |= {
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "HF_HUB_OFFLINE": "1",
    }
    return runyard


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Also run the tests that are marked slow.")


def pytest_collection_modifyitems(config, items):
    """A slow test runs with --slow, or if the command line names its file."""
    named = {Path(argument.partition("::")[0]).resolve() for argument in config.args}
    if not config.getoption("--slow"):
        left_out = {item for item in items if item.get_closest_marker("slow") and item.path not in named}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
