"""Mosaic streaming and LitData over a directory or a bucket."""

import contextlib
import functools
import importlib
import importlib.util
import io
import multiprocessing
import os
import sys

# LitData reads this when it is imported.
os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"


@functools.cache
def import_mosaic():
    """Return `streaming.base`. The package's own `__init__` would import torchvision, so it is not run."""
    sys.modules["streaming"] = importlib.util.module_from_spec(importlib.util.find_spec("streaming"))
    return importlib.import_module("streaming.base")


def write_mosaic(samples, columns, output_directory, shard_bytes=1 << 26):
    with import_mosaic().MDSWriter(out=str(output_directory), columns=columns, size_limit=shard_bytes) as writer:
        for sample in samples:
            writer.write(sample)


def create_mosaic_loader(url, cache_directory, batch_size, num_workers=0, **options):
    mosaic = import_mosaic()
    dataset = mosaic.StreamingDataset(
        remote=url, local=str(cache_directory), shuffle=True, batch_size=batch_size, **options
    )
    return mosaic.StreamingDataLoader(dataset, batch_size=batch_size, num_workers=num_workers)


def allow_litdata_http(worker_id=None):
    """LitData has no option for an endpoint without TLS."""
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True


def create_litdata_loader(url, cache_directory, batch_size, num_workers=0):
    import litdata

    allow_litdata_http()
    worker_options = {}
    if num_workers:  # its fast downloads use obstore, which hangs in a fork of this process
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["litdata"])
        worker_options = {
            "num_workers": num_workers,
            "multiprocessing_context": context,
            "worker_init_fn": allow_litdata_http,
        }
    with contextlib.redirect_stdout(io.StringIO()):
        dataset = litdata.StreamingDataset(url, cache_dir=cache_directory and str(cache_directory), shuffle=True)
    return litdata.StreamingDataLoader(dataset, batch_size=batch_size, **worker_options)
