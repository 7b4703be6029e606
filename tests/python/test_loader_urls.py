"""URLs in Python: path objects, botocore's sources of keys, and hf:// against a stand-in for the Hub."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import loaderd
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gate import s3_error, secret_of, serve
from harness import BUILD, DEADLINE_S, is_network_setting, offline_settings
from loader_helpers import ON_GPU, host, seen

URL = "s3://bucket/x.npy"
TOKEN = "hf_madeup"
COMMITS = {"main": "a" * 40, "refs/convert/parquet": "b" * 40}
NAMES = ["d/1.npy", "d/2.npy", "d/10.npy", "d/a b#%.npy", "d/e/0.npy", "d/.hidden.npy"]


@pytest.fixture
def gate(tmp_path, monkeypatch):
    (tmp_path / "bucket").mkdir()
    np.save(tmp_path / "bucket/x.npy", np.arange(10))
    with serve(tmp_path) as server:
        for name in filter(is_network_setting, list(os.environ)):
            monkeypatch.delenv(name)
        for name, value in (offline_settings(tmp_path) | {"AWS_ENDPOINT_URL": server.url}).items():
            monkeypatch.setenv(name, value)
        yield server


def values(data, **keywords):
    with loaderd.Loader(data, batch_size=4, framework="numpy", **keywords) as loader:
        return seen(loader)


class CloudPath(os.PathLike):
    def __str__(self):
        return URL

    def __fspath__(self):
        raise AssertionError("this would download the file")


def test_a_url_may_stand_wherever_a_path_does(gate):
    for data in (URL, Path(URL), CloudPath(), Path(gate.url) / "bucket/x.npy", {"x": {"path": Path(URL)}}):
        assert values(data) == list(range(10))
    np.save(gate.root / "bucket/subset.npy", np.array([7, 2]))
    assert values(URL, subset="s3://bucket/subset.npy") == [7, 2]
    with loaderd.Table(URL, max_rows=2, framework="numpy") as table:
        assert table.gather(np.array([9, 0])).result()[0].tolist() == [9, 0]


@pytest.mark.parametrize("framework", [pytest.param(name, marks=ON_GPU) for name in ("torch", "jax")])
def test_parquet_in_a_bucket_arrives_on_a_gpu(gate, framework):
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 50_000, length, dtype=np.int32) for length in rng.integers(1, 300, 2000)]
    pq.write_table(pa.table({"ids": rows}), gate.root / "bucket/t.parquet", row_group_size=100)
    keywords = {"fields": {"ids": {"length": 300}}, "shuffle": "blocks", "framework": framework}
    taken = []
    with loaderd.Loader("s3://bucket/t.parquet", batch_size=50, device="cuda", **keywords) as loader:
        for batch in loader:
            expected = [np.pad(rows[index], (0, 300 - len(rows[index]))) for index in batch.indices]
            assert np.array_equal(host(batch["ids"]), expected)
            taken += batch.indices.tolist()
    assert sorted(taken) == list(range(2000))


def test_a_folder_that_looks_like_a_url_stays_a_folder(gate, monkeypatch):
    monkeypatch.chdir(gate.root)
    Path(URL).parent.mkdir(parents=True)
    np.save(Path(URL), np.arange(3))
    assert values(Path(URL)) == [0, 1, 2]


def test_a_signature_on_the_command_line_is_not_in_the_status(gate):
    """The status names a program's first argument, so the script stands at a path that looks like a URL."""
    script = gate.root / "http:/host/x.npy?key=hush"
    script.parent.mkdir(parents=True)
    script.write_text(
        "import loaderd, subprocess, sys\n"
        "with loaderd.Loader('bucket/x.npy', batch_size=4, framework='numpy') as loader:\n"
        "    next(iter(loader))\n"
        "    subprocess.run([sys.argv[1], 'status', '--json'], check=True)\n"
    )
    command = [sys.executable, "http://host/x.npy?key=hush", BUILD / "loaderctl"]
    status = subprocess.check_output(command, cwd=gate.root, text=True, timeout=DEADLINE_S)
    assert ' x.npy"' in status
    assert "hush" not in status


def test_botocore_assumes_a_role(gate):
    """The gate is the token service too."""
    (gate.root / "aws-config").write_text(
        "[default]\nrole_arn = arn:aws:iam::000000000000:role/reader\nsource_profile = base\n"
        "[profile base]\naws_access_key_id = BASE\naws_secret_access_key = base\n"
    )
    keys = {"AccessKeyId": "ROLE", "SecretAccessKey": secret_of("ROLE"), "SessionToken": "token"}
    keys["Expiration"] = "2100-01-01T00:00:00Z"
    reply = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
    for name in ("Credentials", "AssumeRoleResult", "AssumeRoleResponse"):
        reply = f"<{name}>{reply}</{name}>"
    gate.intercept = lambda request: request.method == "POST" and (200, {}, reply.encode())
    assert values(URL) == list(range(10))
    reads = [request for request in gate.requests if request.method == "GET"]
    assert {(each.key_id, each.headers["x-amz-security-token"]) for each in reads} == {("ROLE", "token")}


def test_botocore_renews_a_containers_keys_in_an_epoch(gate, monkeypatch):
    rows = np.arange(1536)[:, None].repeat(4096, 1)
    np.save(gate.root / "bucket/x.npy", rows)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{gate.url}/role")
    key_ids = iter(["OLD"])

    def intercept(request):
        if request.target == "/role":
            key_id = next(key_ids, "NEW")
            keys = {"AccessKeyId": key_id, "SecretAccessKey": secret_of(key_id), "Token": "token"}
            return 200, {}, json.dumps(keys | {"Expiration": "2100-01-01T00:00:00Z"}).encode()
        first = int(request.headers["Range"].removeprefix("bytes=").split("-")[0])
        late = 1 / 3 < first / rows.nbytes < 0.9
        return late and request.key_id == "OLD" and s3_error(400, "ExpiredToken", request)

    gate.intercept = intercept
    with loaderd.Loader(URL, batch_size=64, framework="numpy") as loader:
        assert np.array_equal(np.concatenate([batch[0] for batch in loader]), rows)
    assert gate.key_ids() == {None, "OLD", "NEW"}


def test_a_failure_of_botocore_is_explained(gate):
    (gate.root / "aws-config").write_text(
        "[default]\nrole_arn = arn:aws:iam::0:role/a\nsource_profile = gone\n"
    )
    with pytest.raises(PermissionError, match=f'{URL}: botocore .*"gone"'):
        values(URL)


class Hub:
    """Has the private dataset own/set, lists two entries a page, and redirects to `files` for their bytes."""

    def __init__(self, gate, files):
        self.gate, self.files = gate, files
        for base, commit in enumerate(COMMITS.values()):
            for number, name in enumerate(NAMES):
                (gate.root / commit / name).parent.mkdir(parents=True, exist_ok=True)
                np.save(gate.root / commit / name, np.array([100 * base + number]))

    def __call__(self, request):
        url = urlsplit(request.target)
        if url.path.startswith("/bucket/"):
            return None
        if request.headers["Authorization"] != f"Bearer {TOKEN}" or "/datasets/own/set" not in url.path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b"{}"
        verb, _, rest = url.path.partition("/own/set")[2].lstrip("/").partition("/")
        if verb == "resolve":
            return 302, {"Location": f"{self.files.url}/{rest}"}, b""
        if verb == "tree":
            return self.tree(url, *unquote(rest).partition("/")[::2])
        if commit := COMMITS.get(unquote(rest) or "main"):
            return 200, {}, json.dumps({"id": "own/set", "sha": commit}).encode()
        return 404, {"X-Error-Code": "RevisionNotFound"}, b"{}"

    def tree(self, url, commit, folder):
        root, query = self.gate.root / commit, parse_qs(url.query)
        if not (root / folder).is_dir():
            return 404, {"X-Error-Code": "EntryNotFound"}, b"{}"
        paths = sorted((root / folder).glob("**/*" if query["recursive"][0].lower() == "true" else "*"))
        entries = [
            {"type": "file" if path.is_file() else "directory", "path": str(path.relative_to(root))}
            | {"oid": "0", "size": 0}
            for path in paths
        ]
        end = int(query.get("cursor", [0])[-1]) + 2
        link = {"Link": f'<{self.gate.url}{url.path}?{url.query}&cursor={end}>; rel="next"'}
        return 200, link if end < len(entries) else {}, json.dumps(entries[end - 2 : end]).encode()


@pytest.fixture
def hub(gate, monkeypatch):
    """The user has logged in. The Hub's library may have read its variables already."""
    monkeypatch.setenv("HF_ENDPOINT", gate.url)
    (gate.root / "huggingface").mkdir()
    (gate.root / "huggingface/token").write_text(TOKEN + "\n")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", gate.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(gate.root / "huggingface/token"))
    with serve(gate.root) as files:
        gate.intercept = Hub(gate, files)
        yield gate.intercept


@pytest.mark.parametrize(
    "path", ["d/*.npy", "d/?.npy", "d/{10,1}.npy", "*/e/*", "d/a b#%.npy", "d/{1..2}.npy"]
)
def test_a_path_on_the_hub_gives_what_the_local_one_does(hub, path):
    assert values(f"hf://datasets/own/set/{path}") == values(f"{hub.gate.root / COMMITS['main']}/{path}")
    assert hub.files.requests
    assert not any("Authorization" in request.headers for request in hub.files.requests)


def test_the_hubs_own_notation(hub):
    assert values("hf://datasets/own/set/**/*.npy") == [0, 1, 2, 3, 4]
    assert values(Path("hf://datasets/own/set@refs/convert/parquet/d/2.npy")) == [101]
    assert values([URL, "hf://datasets/own/set/d/2.npy::hf://datasets/own/set/d/e/*"])[9:] == [9, 1, 4]


def test_all_fields_come_from_one_commit(hub, monkeypatch):
    def move_main(request):
        reply = hub(request)
        monkeypatch.setitem(COMMITS, "main", "b" * 40)
        return reply

    hub.gate.intercept = move_main
    data = {"x": "hf://datasets/own/set/d/1.npy", "y": {"path": "hf://datasets/own/set/d/2.npy"}}
    with loaderd.Loader(data, batch_size=1, framework="numpy") as loader:
        assert [field.tolist() for field in next(iter(loader))] == [[0], [1]]


@pytest.mark.parametrize(
    ("url", "error", "words"),
    [
        ("hf://datasets/own/other/*.npy", FileNotFoundError, "no such dataset.*HF_TOKEN"),
        ("hf://datasets/own/set@v9/*.npy", FileNotFoundError, "no such revision"),
        ("hf://datasets/own/set/d/*.tar", FileNotFoundError, "matches no file"),
        ("hf://datasets/own/set/e/*", FileNotFoundError, "matches no file"),
        ("hf://datasets/own/set", ValueError, "OWNER/NAME"),
    ],
)
def test_a_mistake_on_the_hub_is_explained(hub, url, error, words):
    with pytest.raises(error, match=words) as raised:
        values(url)
    assert url in str(raised.value)
    assert TOKEN not in str(raised.value)


def test_the_hubs_library_is_asked_for_by_name(gate, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match="pip install huggingface_hub"):
        values("hf://datasets/own/set/*.npy")
