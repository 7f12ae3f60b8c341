from feedline.storage.remote.client import parse_location
from tests.cli.helpers import encode_image, write_json_lines
from tests.storage.remote.helpers import list_keys
from tests.support.minio import ACCESS_KEY, SECRET_KEY


def test_every_command_takes_a_url(cli, minio, bucket_url, tmp_path, monkeypatch):
    write_json_lines("rows/a.jsonl", {"label": 0, "tokens": [1]}, {"label": 1, "tokens": [1, 2]})
    minio.upload_directory("rows", f"{bucket_url}/rows")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    url = f"{bucket_url}/store".replace("//", f"//{ACCESS_KEY}:{SECRET_KEY}@")

    def run_command(*arguments):
        result = cli.get_json(*arguments, "--storage-option", f"endpoint={minio.endpoint}")
        assert SECRET_KEY not in str(result)
        return result

    for _ in range(2):
        result = run_command("build", f"{bucket_url}/rows/*.jsonl", url, "--mode", "append", "--compression", "zstd")
    assert (result["store"], result["samples"]) == (f"{bucket_url}/store", 4)
    run_command("build", url, "copy")
    remote_split, local_split = (run_command("inspect", path)["splits"]["train"] for path in (url, "copy"))
    assert all(remote_split[key] == local_split[key] for key in ("samples", "lengths", "classes", "nulls"))
    assert run_command("bench", url, "--seconds", 0, "--workers", 0)["samples"] == 4
    result = run_command("compact", url)
    assert (result["before"]["files"], result["after"]["files"], len(result["retained"])) == (2, 1, 2)
    assert run_command("compact", url, "--retention-hours", 0)["retained"] == []
    assert run_command("verify", url)["files"] == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "rows"]


def test_verify_names_a_corrupt_object_over_http(cli, minio):
    write_json_lines("rows.jsonl", {"id": 1})
    cli.get_json("build", "rows.jsonl", "s3://public/verified")
    url = f"{minio.endpoint}/public/verified"
    assert "is intact" in cli.get_stdout("verify", url)
    assert "is read-only" in cli.get_error("compact", url)
    path = parse_location("s3://public/verified") / list_keys("s3://public/verified")[-1]
    path.write_bytes(path.read_bytes()[::-1])
    assert f"{path.name} is corrupt" in cli.get_error("verify", url)
    assert "bucket of s3://missing/store" in cli.get_error("inspect", "s3://missing/store")


def test_inspect_downloads_only_some_blocks(cli, proxy, bucket_url, tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.storage.blocks.BLOCK_BYTES", 256)
    monkeypatch.setattr("feedline.cli.inspection.MAX_SAMPLED_BLOCKS", 2)
    for index in range(20):
        (tmp_path / "images/cat").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"images/cat/{index}.png").write_bytes(encode_image((index, 0, 0)))
    cli.get_json("build", "images", bucket_url)
    output = cli.get_stdout("inspect", bucket_url, "--storage-option", f"endpoint={proxy.endpoint}")
    assert "20 samples" in output and "estimated from" in output and proxy.request_count <= 6
    assert len(cli.get_json("inspect", bucket_url, "--preview", "preview.png")["preview"]["indices"]) == 20
