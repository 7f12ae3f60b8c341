"""`decode_images` against torch's loader with Pillow, and against DALI on the same CPUs."""

import dataclasses
import functools
import importlib.util
import os
import time
from collections.abc import Callable

import torch

import feedline as fl
from benchmarks import photographs, workloads
from benchmarks.harness import Benchmark, Case, SelfTimedContender, time_call
from benchmarks.photographs import MEAN, STD

DALI_QUEUE_DEPTH = 2  # its default
CORE_COUNT = len(os.sched_getaffinity(0))


def create_small_pngs():
    tiles = [
        photograph.crop((left, left, left + 160, left + 160)).resize((32, 32))
        for photograph in photographs.load_photographs()
        for left in range(0, 128, 16)
    ]
    return [photographs.encode_image(tile, "PNG", icc_profile=None) for tile in tiles]


def create_mosaic_files(size):
    return [photographs.encode_image(photographs.create_mosaic(size, index), quality=90) for index in range(4)]


@dataclasses.dataclass(frozen=True)
class ImageJob:
    create_files: Callable[[], list[bytes]] = photographs.create_imagenet_like_files
    images_per_core: int = 512
    batch_size: int = 64
    size: int = 224
    is_normalized: bool = True
    # With this short side, a center crop replaces the random crop and the flip.
    resize: int | None = None
    # The short side with which feedline's store is built. The peers read the originals.
    stored_size: int | None = None

    def list_files(self):
        files = self.create_files()
        return [files[index % len(files)] for index in range(self.images_per_core * CORE_COUNT)]

    def create_view(self, files, directory, **options):
        samples = ({"image": data, "label": index} for index, data in enumerate(files))
        write_options = {} if self.stored_size is None else {"resize": self.stored_size, "quality": 90}
        options |= {"crop": "random", "flip": True} if self.resize is None else {"resize": self.resize}
        options |= {"mean": MEAN, "std": STD} if self.is_normalized else {}
        return fl.write(directory / "store", samples, **write_options).decode_images("image", size=self.size, **options)


class DaliLoader:
    """DALI's ImageNet pipeline, with a decoder that reads only the crop."""

    def __init__(self, job, files, directory):
        from nvidia.dali import fn, pipeline_def, types

        paths = [str(directory / str(index)) for index in range(len(files))]
        for path, data in zip(paths, files):
            with open(path, "wb") as file:
                file.write(data)

        @pipeline_def(batch_size=job.batch_size, num_threads=CORE_COUNT, device_id=None, seed=0)
        def create_pipeline():
            data, label = fn.readers.file(files=paths, shuffle_after_epoch=True)
            options = {"dtype": types.UINT8}
            if job.is_normalized:
                options = {"mean": [255 * value for value in MEAN], "std": [255 * value for value in STD]}
            if job.resize is None:
                image = fn.decoders.image_random_crop(data, random_area=[0.08, 1], num_attempts=10)
                image, options["mirror"] = fn.resize(image, size=[job.size] * 2), fn.random.coin_flip()
            else:
                image = fn.resize(fn.decoders.image(data), resize_shorter=job.resize)
            return fn.crop_mirror_normalize(image, crop=[job.size] * 2, output_layout="CHW", **options), label

        self._pipeline, self._step_count = create_pipeline(), len(files) // job.batch_size

    def __iter__(self):
        for _ in range(self._step_count):
            images, labels = self._pipeline.run()
            yield {"image": torch.from_dlpack(images.as_tensor()), "label": torch.from_numpy(labels.as_array())}

    def time_epoch(self):
        """DALI never stops prefetching. So start with an empty queue, and let it fill before another contender runs."""
        for _ in range(DALI_QUEUE_DEPTH):
            self._pipeline.run()
        seconds = time_call(lambda: workloads.consume_batches(self))
        time.sleep(1.5 * seconds * DALI_QUEUE_DEPTH / self._step_count)
        return seconds


def summarize_epoch(loader):
    """Crops are random, so compare the labels, the shape, and the mean and the spread of each channel."""
    labels, moments = [], []
    for batch in loader:
        labels += batch["label"].flatten().tolist()
        images = batch["image"].float() / (64 if batch["image"].dtype == torch.uint8 else 1)
        moments.append(torch.stack(torch.std_mean(images, (0, 2, 3))).cpu())
    return sorted(labels), (batch["image"].shape, batch["image"].dtype), torch.stack(moments).mean(0)


def create_checked_contenders(loaders):
    expected, *summaries = map(summarize_epoch, loaders.values())
    for actual in summaries:
        assert actual[:2] == expected[:2]
        torch.testing.assert_close(actual[2], expected[2], rtol=0, atol=0.1)
    return {
        name: SelfTimedContender(loader.time_epoch)
        if name == "DALI"
        else functools.partial(workloads.consume_batches, loader)
        for name, loader in loaders.items()
    }


def prepare_epoch(context, job, target_ratios):
    files = job.list_files()
    loaders = {"feedline": fl.DataLoader(job.create_view(files, context.directory), job.batch_size, shuffle=True)}
    if job.size <= 64:  # the manual advises workers for these
        options = {"num_workers": CORE_COUNT, "persistent_workers": True}
        loaders["feedline (workers)"] = fl.DataLoader(loaders["feedline"].dataset, job.batch_size, True, **options)
    if context.include_peers:
        dataset = photographs.PillowDataset(files, job.size, job.is_normalized, job.resize)
        create_loader = functools.partial(torch.utils.data.DataLoader, dataset, job.batch_size, shuffle=True)
        loaders |= workloads.create_worker_variants("torch", create_loader, (CORE_COUNT, 2 * CORE_COUNT))
        if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
            loaders["DALI"] = DaliLoader(job, files, context.directory)
    return Benchmark(create_checked_contenders(loaders), target_ratios, len(files), "images")


def prepare_scaling(context):
    job = ImageJob()
    files = job.list_files()
    loaders = {
        name: fl.DataLoader(job.create_view(files, context.directory / name, num_threads=count), job.batch_size, True)
        for name, count in {"feedline": None, "one thread": 1}.items()
    }
    return Benchmark(create_checked_contenders(context.select_contenders(loaders)), {}, len(files), "images")


def generate_cases():
    jobs = {
        "100 KB JPEGs to float32": (ImageJob(), {"torch": 2, "DALI": 1.4}),
        "100 KB JPEGs to uint8": (ImageJob(is_normalized=False), {"torch": 1.7, "DALI": 1.4}),
        "100 KB JPEGs stored at 256, to float32": (ImageJob(stored_size=256), {"torch": 3.5}),
        "100 KB JPEGs, center crop, to float32": (ImageJob(resize=256), {}),
        "32x32 PNGs to float32": (ImageJob(create_small_pngs, 2048, batch_size=256, size=32), {}),
        "1280x720 JPEGs to 384x384 float32": (
            ImageJob(functools.partial(create_mosaic_files, (1280, 720)), 96, batch_size=16, size=384),
            {},
        ),
        "12-megapixel JPEGs to float32": (
            ImageJob(functools.partial(create_mosaic_files, (4000, 3000)), 12, batch_size=4),
            {},
        ),
    }
    for title, arguments in jobs.items():
        yield Case(f"Images: {title}", prepare_epoch, *arguments)
    yield Case(f"Images: 100 KB JPEGs to float32, {CORE_COUNT} threads", prepare_scaling)
