"""s3fs and gcsfs against their emulators. The functions that are not tests run inside the namespace."""

import json
import sys

import pytest
from store.remote.emulators import RELAY_PORT, RUNYARD, Bucket, Relay, client_settings, isolated_network
from store.remote.fake_training import new_attempt, resume, save, send, weights

from runyard.base import storage
from runyard.base.errors import RunyardError, UserError
from runyard.data import remote
from runyard.store import checkpoints, metrics
from runyard.store.home import Home
from runyard.store.remote import Mirror, download_checkpoint, download_run
from runyard.store.remote.folder import RemoteFolder
from runyard.store.run import Superseded

LARGE = 3 << 20


@pytest.fixture
def network():
    with isolated_network() as network:
        yield network


def test_the_namespace_has_no_way_out(network):
    devices = json.loads(network.run(["ip", "-json", "link"]).stdout)
    assert [device["ifname"] for device in devices if "UP" in device["flags"]] == ["lo"]
    assert network.run(["ip", "route"]).stdout == ""


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_data_and_runs_in_a_bucket(network, tmp_path, scheme):
    env = {**client_settings(RELAY_PORT), "RUNYARD_CACHE": str(tmp_path / "cache"), "AWS_MAX_ATTEMPTS": "1"}
    errors = network.call(use_a_bucket, network, scheme, tmp_path, env=env)
    assert "Using the copy in the cache" in errors
    assert "Traceback" not in errors


def use_a_bucket(network, scheme, folder):
    relay = Relay()
    with Bucket(network, scheme, folder / "server") as bucket:
        fetch_data(bucket, relay)
        survive_an_outage_and_move(bucket, relay, folder)
        lose_the_server_for_good(bucket, relay, folder)


def fetch_data(bucket, relay):
    for name in ("b.tok16", "a.tok16", "c.txt", "deep/d.tok16"):
        storage.write(f"{bucket.url}/data/{name}", name.encode())
    pattern = f"{bucket.url}/data/*.tok16"
    first, second = remote.fetch(pattern)
    assert (first.read_text(), second.read_text()) == ("a.tok16", "b.tok16")
    assert len(remote.fetch(f"{bucket.url}/data/**/*.tok16")) == 3

    unchanged = second.stat().st_ino
    storage.write(f"{bucket.url}/data/a.tok16", b"changed")  # of the same size
    assert remote.fetch(pattern) == [first, second]
    assert (first.read_text(), second.stat().st_ino) == ("changed", unchanged)

    for name, message in (
        ("data/no.tok16", "no such file"),
        ("data/*.npz", "no file matches"),
        ("data", "folder"),
    ):
        with pytest.raises(UserError, match=message):
            remote.fetch(f"{bucket.url}/{name}")
    with pytest.raises(UserError, match="no such file, folder or bucket"):
        remote.fetch(f"{bucket.scheme}://absent/a.tok16")

    relay.stop_after(0)
    remote._WAIT_WITH_A_COPY_SECONDS = 0.3
    assert remote.fetch(pattern) == [first, second]
    relay.resume()


def survive_an_outage_and_move(bucket, relay, folder):
    url, attempt = f"{bucket.url}/run0", new_attempt(folder / "first")
    with pytest.raises(UserError, match="no such bucket"):
        Mirror(attempt, f"{bucket.scheme}://absent/run0", keep=1)
    mirror = Mirror(attempt, url, keep=1)
    send(mirror, save(attempt, 1))
    with pytest.raises(UserError, match="belongs to another run"):
        Mirror(new_attempt(folder / "other"), url, keep=1)
    Mirror(new_attempt(folder / "other"), f"{url}0", keep=1).finish()  # a longer name is another folder

    is_durable = bucket.scheme == "gs"  # moto would forget its files, so only its connections are cut
    relay.stop_after(LARGE // 2, bucket.kill if is_durable else None)
    mirror.upload(save(attempt, 2, LARGE))
    relay.stopped.wait()
    save(attempt, 3)
    checkpoints.prune(attempt, keep=1)
    assert mirror._uploaded_step == 1
    if is_durable:
        bucket.start()
    relay.resume()
    mirror.finish()
    assert [found.step for found in RemoteFolder(url).listing()] == [2]

    run = download_run(url, Home(folder / "second"))
    assert (checkpoints.newest_whole(run).path / "model.safetensors").read_bytes() == weights(2, LARGE)
    stale = Mirror(resume(run), url, keep=1)
    later = resume(download_run(url, Home(folder / "third")))
    newest = Mirror(later, url, keep=1)
    newest.upload(save(later, 4))
    newest.finish()
    stale.upload(save(run.latest(), 9))
    with pytest.raises(Superseded):
        stale.finish()
    assert download_checkpoint(url, folder / "restored").step == 4
    assert [row["step"] for row in metrics.history(download_run(url, Home(folder / "fourth")))] == [1, 2, 4]


def lose_the_server_for_good(bucket, relay, folder):
    attempt = new_attempt(folder / "last")
    mirror = Mirror(attempt, f"{bucket.url}/run1", keep=1)
    relay.stop_after(LARGE // 2, bucket.kill)
    mirror.upload(save(attempt, 1, LARGE))
    relay.stopped.wait()
    with pytest.raises(RunyardError, match=f"the checkpoint at step 1 did not reach {bucket.url}/run1"):
        mirror.finish(patience=0, timeout=1)
    assert checkpoints.newest_whole(attempt.run).step == 1


@pytest.mark.slow
def test_the_command_line_reads_from_a_bucket(network, tmp_path):
    (tmp_path / "a.tok16").write_bytes(bytes.fromhex("883ce30350c4"))
    with Bucket(network, "gs", tmp_path / "server") as bucket:
        bucket.put("data/a.tok16", tmp_path / "a.tok16")
        env = {**bucket.env, "RUNYARD_CACHE": str(tmp_path / "cache")}
        done = network.run([RUNYARD, "data", "inspect", "gs://bucket/data/*.tok16", "--json"], env)
    assert [facts["start"] for facts in json.loads(done.stdout)] == [[15496, 995, 50256]]


@pytest.mark.parametrize(("scheme", "package", "extra"), [("gs", "gcsfs", "gcs"), ("s3", "s3fs", "s3")])
def test_a_missing_extra_is_named(network, scheme, package, extra):
    network.call(go_without, scheme, package, extra, env=client_settings())


def go_without(scheme, package, extra):
    sys.modules[package] = None
    with pytest.raises(UserError, match=rf"need {package}: pip install 'runyard\[{extra}\]'"):
        storage.read(f"{scheme}://bucket/a")
