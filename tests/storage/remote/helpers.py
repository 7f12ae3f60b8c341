import tempfile

import feedline as fl
from feedline.storage.remote.client import parse_location


def create_rows(start, stop):
    return [{"id": index} for index in range(start, stop)]


def read_ids(location, split=None):
    return [sample["id"] for sample in fl.to_list(list(fl.open(location, split=split)))]


def list_keys(url):
    return sorted(info.key for info in parse_location(url).list_objects())


def is_manifest_put(request):
    return request.method == "PUT" and request.path.endswith("/manifest.json")


def assert_copy_is_intact(minio, url):
    """A copy of the prefix is a local store, which has a stricter check for unlisted files."""
    with tempfile.TemporaryDirectory() as directory:
        minio.download_directory(url, directory)
        for split in fl.open(directory).splits.values():
            split.verify()
