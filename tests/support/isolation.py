"""Chooses how a job is isolated, and runs it as an ordinary user."""

import os
import pwd
import subprocess
from pathlib import Path

import pytest

import runyard as package
from runyard.launch.job.sandbox import has_landlock

from support import Runyard

MEANS = ["overlay", "links", "landlock", "copies"]
SYSTEM_PYTHON = "/usr/bin/python3"  # root's own may lie in a folder that no one else can enter


class AsNobody(Runyard):
    def __init__(self, folder, compiled_rules):
        super().__init__(folder, folder / "cache")
        libraries = [Path(package.__file__).parents[1], Path(pytest.__file__).parents[1]]
        self.env |= {"PYTHONPATH": os.pathsep.join(map(str, libraries)), "HOME": str(folder)}
        self.env["XDG_CACHE_HOME"] = compiled_rules
        self.env["PATH"] = "/usr/bin:/bin"

    @staticmethod
    def command(*arguments):
        return [SYSTEM_PYTHON, "-P", "-m", "runyard", *map(str, arguments)]

    def __call__(self, *arguments, group=None, **options):
        """The project's files get that `group`, which is not the user's first."""
        nobody = pwd.getpwnam("nobody")
        owner = f"{nobody.pw_uid}:{group or nobody.pw_gid}"
        subprocess.run(["chown", "-hR", owner, self.project.parents[1]], check=True)
        ids = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": [group] if group else []}
        return super().__call__(*arguments, **ids, **options)


def use(runyard, means):
    if means in ("overlay", "links") and subprocess.run(["env", "unshare", "-Urm", "true"]).returncode:
        pytest.skip("needs user namespaces")
    if means == "landlock" and not has_landlock():
        pytest.skip("needs Landlock")
    runyard.env["RUNYARD_ISOLATION"] = means
