"""No size or count decides whether source code is recorded, a change is noticed or a link is found."""

import os
import time

import pytest

from runyard.base.errors import UserError
from runyard.launch.project import changed_data, listings, scan, survey
from runyard.launch.project.listings import Listings
from runyard.launch.project.mentions import mentioned_paths
from runyard.launch.project.originals import plan_attachments
from runyard.store.snapshots import Snapshot, SnapshotFile


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path.resolve() / "above/project").mkdir(parents=True)
    return folder


def write(root, *names, text=""):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def scanned(root):
    return scan.scan_project(root, [], [], "no-home")


def test_source_is_recorded_among_any_amount_of_data(root, monkeypatch):
    monkeypatch.setattr(scan, "MAX_FOLDER_FILES", 10)
    monkeypatch.setattr(scan, "MAX_FOLDER_DATA_FILES", 5)
    sources = ["set/z/deep/prepare.py", *(f"vendor/{number}.py" for number in range(30))]
    write(
        root,
        *sources,
        "vendor/schema.json",
        "set/z/old/skip.py",
        "set/z/env/lib/a.py",
        "set/z/env/pyvenv.cfg",
    )
    write(root, "set/z/.gitignore", text="old/")
    write(root, *(f"{folder}/{number}.jpg" for folder in ("set", "pictures") for number in range(30)))
    found = scanned(root)
    assert set(found.files) == {*sources, "vendor/schema.json"}
    assert found.large == ["pictures", "set"]
    assert sorted(found.folders) == ["set", "set/z", "set/z/deep", "vendor"]


def test_too_much_source_is_refused_until_it_is_ignored(root, monkeypatch):
    monkeypatch.setattr(scan, "MAX_SOURCE_FILES", 100)
    write(root, *(f"labels/{number}.yaml" for number in range(101)))
    with pytest.raises(UserError, match=r"over 100 source files.*\.gitignore.*labels/"):
        scanned(root)
    write(root, ".gitignore", text="labels/")
    assert list(scanned(root).files) == [".gitignore"]


def test_a_folder_is_listed_again_only_once_it_has_changed_or_the_cache_is_damaged(root, monkeypatch):
    monkeypatch.setattr(listings, "_SETTLED_NANOSECONDS", 0)
    write(root, *map(str, range(40)), os.fsdecode(b"\xff/a"))
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))

    def links():
        known = Listings(root)
        found = known.of(str(root)).links
        known.save()
        return found, len(listed)

    assert links() == links() == ({}, 1)
    before = root.stat()
    time.sleep(0.02)
    (root / "link").symlink_to("/target")
    os.utime(root, ns=(before.st_atime_ns, before.st_mtime_ns))  # as rsync and tar do
    assert links() == links() == ({"link": "/target"}, 2)
    (cache,) = (root.parents[1] / "cache/listings").iterdir()
    cache.write_bytes(cache.read_bytes().replace(b"/target", b"/tarzet"))
    assert links() == ({"link": "/target"}, 3)


@pytest.mark.parametrize("can_seal", [True, False])
def test_data_past_the_effort_of_a_search_is_sealed_or_else_searched_all_the_same(
    root, monkeypatch, can_seal
):
    monkeypatch.setattr(survey, "_EFFORT_FOR_DATA", 150)
    write(root, "data/a/b/file", "../../far")
    (root / "data/a/b/link").symlink_to(root.parents[1] / "far")
    tree = root.parents[1] / "tree"
    around = survey.Surroundings(
        root, Snapshot(files={}, data=["data"]), root.parents[1], lambda path: tree / path.relative_to("/"),
        [], [], [], [], set(), [], {},
    )  # fmt: skip
    planned = plan_attachments(around, "overlay" if can_seal else "landlock", None, can_seal=can_seal)
    if can_seal:
        assert planned.overlays[0].follows["above/project/data"] is False
    else:
        assert planned.links[around.mirror_of(root / "data/a/b/link")] == f"{tree}{root.parents[1]}/far"


def test_the_neighbours_that_code_spells_out_are_known(root):
    write(root.parent, "one/a.csv", "two/x/a", "three/a", "unused/a")
    text = """open("../one/a.csv"); os.path.join("..", "two", "x"); f"../three/{name}.pt"; "../absent/a" """
    write(root, "t.py", text=text)
    snapshot = Snapshot(files={"t.py": SnapshotFile(sha256="")})
    found = {os.path.relpath(path, root) for path in mentioned_paths(snapshot, root, root, root)}
    assert found - {".."} == {"../one/a.csv", "../two/x", "../three"}


def test_changes_to_left_out_files_are_named_but_not_logs_or_shared_folders(root):
    def changed(*skipped):
        return sorted(
            filter(None, changed_data.look_for_changes((submitted, time.time()), snapshot, root, skipped))
        )

    edited = ["big.pt", ".env", "few/a/edited", "many/added", "few/train.log", "few/cache/a"]
    write(
        root,
        *set(edited) - {"many/added"},
        "few/b/gone",
        "same.pt",
        *(f"many/{name}/a" for name in "abcdefgh"),
    )
    time.sleep(0.02)
    submitted = time.time()
    time.sleep(0.02)
    snapshot = Snapshot(files={}, data=["big.pt", "same.pt", "few", "many"], linked=[".env"])
    assert changed() == []
    write(root, *edited, text="new")
    (root / "few/b/gone").unlink()
    assert changed(str(root / "few/cache")) == [".env", "big.pt", "few/a/edited", "few/b", "many/added"]
