"""What an image's name means to each runtime, and Apptainer's copies of images in the cache."""

import hashlib
import os
import re
import subprocess
from pathlib import Path

from runyard.base.console import notice
from runyard.base.errors import RunyardError, UserError
from runyard.base.files import replacing
from runyard.base.places import absolute, is_url
from runyard.data.cache import cache_folder
from runyard.data.seals import is_intact, seal_beside, write_seal
from runyard.spec.job import Job

_ARCHIVE = re.compile(r"(docker-archive|oci-archive):(.+)")
_FILE = re.compile(r"[/.~].*|.*\.(sif|sqsh)")


def image_for(job: Job, runtime: str) -> str:
    if path := _local_path(job):
        return path
    if runtime == "apptainer":
        if not (pulled := _copy_of(job)).exists():
            raise RunyardError(f"{pulled}, the copy of the image {job.image}, is not on this machine.")
        return str(pulled)
    name = str(job.image).removeprefix("docker://")
    registry, slash, rest = name.partition("/")
    return f"{registry}#{rest}" if runtime == "pyxis" and slash and re.search("[.:]", registry) else name


def pull(job: Job, apptainer: str) -> None:
    if path := _local_path(job):
        if not os.path.exists(path):
            raise UserError(f"{job.name}: the image {path} does not exist.")
    elif not is_intact(seal_beside(copy := _copy_of(job))):
        notice(f"Fetching the image {job.image}")
        with replacing(copy) as draft:
            command = [apptainer, "--quiet", "build", str(draft), _address(job)]
            result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
            if result.returncode:
                said = result.stderr.strip().rpartition("\n")[2]
                raise UserError(f"{job.name}: Apptainer could not fetch the image {job.image}: {said}")
        write_seal(seal_beside(copy), [copy])


def _local_path(job: Job) -> str | None:
    image = str(job.image)
    return absolute(image, Path(job.directory)) if _FILE.fullmatch(image) and not is_url(image) else None


def _address(job: Job) -> str:
    image = str(job.image)
    if archive := _ARCHIVE.fullmatch(image):
        return f"{archive[1]}:{absolute(archive[2], Path(job.directory))}"
    return image if is_url(image) else f"docker://{image}"


def _copy_of(job: Job) -> Path:
    return cache_folder("containers") / f"{hashlib.sha256(_address(job).encode()).hexdigest()[:24]}.sif"
