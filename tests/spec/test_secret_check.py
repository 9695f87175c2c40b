"""Secrets in the files that jobs write. Every secret here is made up."""

import base64
import gzip
import io
import json
import pickle
import tarfile
import urllib.parse
import zipfile

import numpy as np
import pytest

from runyard.base.errors import UserError
from runyard.spec import archives
from runyard.spec.secret_check import SecretCheck
from runyard.spec.secret_files import redact
from runyard.spec.secrets import Secrets

pytestmark = pytest.mark.slow

KNOWN, TOKEN = 'made"up&pass/word-1', "hf_" + "madeQxLkTzWpRvNbYcHgJfDsAeUiOoKmZt"
UUID = "3f2b8c1e-9a4d-4e7b-b6c5-d81f0a27e93c"


def tar(name, content, compression=""):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=f"w:{compression}") as archive:
        for member, data in (("first.txt", b"harmless"), (name, content)):
            header = tarfile.TarInfo(member)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return file.getvalue()


def zipped(name, content, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        archive.writestr(name, content)
    return file.getvalue()


def npz(value):
    np.savez_compressed(file := io.BytesIO(), weights=np.arange(999.0), args=value)
    return file.getvalue()


def zstd(content):
    import cramjam

    return bytes(cramjam.zstd.compress(content * 9))


def verdict(tmp_path, content):
    (path := tmp_path / "saved").write_bytes(content)
    check = SecretCheck(Secrets({"DB_PASSWORD": KNOWN}))
    check.file(path, "saved")
    try:
        check.refuse_any("stopped")
    except UserError as error:
        return str(error)
    return None


WRITERS = {
    "gz": lambda text: gzip.compress(text.encode()),
    "gz cut short": lambda text: gzip.compress(f"{text}\n{list(range(9999))}".encode())[:-999],
    "zst": lambda text: zstd(f"{text}\n".encode()),
    "tar": lambda text: tar("t.py", text.encode()),
    "tgz": lambda text: tar("t.py", text.encode(), "gz"),
    "tar.xz": lambda text: tar("t.py", text.encode(), "xz"),
    "zip in tar.bz2": lambda text: tar("code.zip", zipped("t.py", text), "bz2"),
    "npz of text": npz,
    "npz of a dict": lambda text: npz({"hub": text}),
    "pickle": lambda text: pickle.dumps({"hub": text}, 2),
    "pt": lambda text: zipped("m/data.pkl", pickle.dumps({"hub": text}, 2), zipfile.ZIP_STORED),
    "base64": lambda text: b"data: " + base64.b64encode(f"a: {text}\n".encode()),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_secret_is_found_inside_what_jobs_write(tmp_path, kind):
    assert verdict(tmp_path, WRITERS[kind]("an ordinary sentence")) is None
    for secret in (KNOWN, TOKEN):
        said = verdict(tmp_path, WRITERS[kind](secret))
        assert "secret in saved" in said and secret not in said


def test_a_known_secret_is_found_in_a_url_in_json_and_in_wrapped_base64(tmp_path):
    texts = [urllib.parse.quote(KNOWN, safe="").encode(), json.dumps(KNOWN).encode()]
    texts += [base64.encodebytes(f"{'.' * before}{KNOWN}".encode()) for before in (48, 49, 50)]
    assert all(verdict(tmp_path, text) for text in texts)


def test_the_file_inside_an_archive_is_named(tmp_path):
    assert "saved (./.env)" in verdict(tmp_path, tar("./.env", b"DB_PASSWORD=plainword", "gz"))
    assert "saved (src/t.py:2)" in verdict(tmp_path, zipped("src/t.py", f"\nlogin('{TOKEN}')"))


def test_an_archive_past_the_limits_is_not_let_through(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "FREE_BYTES", 1 << 20)
    assert "times its size" in verdict(tmp_path, gzip.compress(bytes(8 << 20)))
    content = b"harmless"
    for _ in range(archives.MOST_LAYERS + 1):
        assert verdict(tmp_path, content) is None
        content = gzip.compress(content)
    assert "layers" in verdict(tmp_path, content)


def test_what_only_begins_like_an_archive_is_still_searched(tmp_path):
    for start in (b"BZh", b"PK\x03\x04", b"\x80\x04", b"\x93NUMPY"):
        assert verdict(tmp_path, start + b" harmless") is None
        assert verdict(tmp_path, start + f" {KNOWN}".encode())
    assert verdict(tmp_path, f"BZh {TOKEN}".encode())


def test_a_uuid_is_an_id_unless_its_name_or_the_rules_say_otherwise():
    for line in (f"run_key: {UUID}", f'{{"idempotency_key": "{UUID}"}}', f"Task(key={UUID}, n=1)"):
        assert redact(line, Secrets()) == line
    for name in ("api_key", "pinecone_key", "heroku_key", "run_token", "SECRET_RUN_KEY"):
        assert UUID not in redact(f"{name}: {UUID}", Secrets())


def test_a_password_in_a_url_is_hidden_whole_and_its_marker_is_no_alarm(tmp_path):
    hidden = redact("https://ann:made:Up-pw-9@example.org/simple", Secrets())
    assert "made" not in hidden and verdict(tmp_path, hidden.encode()) is None
    assert verdict(tmp_path, b"curl --user ann:<secret:PASSWORD> example.org") is None
