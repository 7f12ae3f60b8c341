"""A pretrained model sees no difference between `decode_images` and Pillow."""

import pytest
import torch
from torch.nn import functional

import feedline as fl
from benchmarks import photographs
from benchmarks.photographs import MEAN, STD, convert_to_tensor, crop_center, decode_with_pillow, encode_image
from tests.images.helpers import open_files

pytestmark = pytest.mark.slow  # it downloads 47 MB


def run_resnet18(weights, images):
    """timm imports torchvision, which does not load beside a CPU build of torch."""

    def convolve(features, convolution, norm, stride=1):
        kernel = weights[f"{convolution}.weight"]
        features = functional.conv2d(features, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(features, *(weights[f"{norm}.{name}"] for name in names))

    features = functional.max_pool2d(convolve(images, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{layer}.{index}" for layer in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        residual = convolve(features, f"{block}.conv1", f"{block}.bn1", stride).relu()
        if stride > 1:
            features = convolve(features, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        features = (features + convolve(residual, f"{block}.conv2", f"{block}.bn2")).relu()
    return functional.linear(features.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def test_pretrained_resnet_gives_the_same_top_classes():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    enlarged = [image.resize((4 * image.width, 4 * image.height)) for image in photographs.load_photographs()]
    files = photographs.create_imagenet_like_files() + [encode_image(image, quality=90) for image in enlarged]
    view = open_files(files).decode_images("image", size=224, resize=256, mean=MEAN, std=STD)
    actual = run_resnet18(weights, next(iter(fl.DataLoader(view, len(files))))["image"])
    images = [convert_to_tensor(crop_center(decode_with_pillow(data), 256, 224), True) for data in files]
    assert actual.argmax(1).tolist() == run_resnet18(weights, torch.stack(images)).argmax(1).tolist()
    assert 281 <= actual[4].argmax() <= 285 and actual[8].argmax() == 967  # a cat, and an espresso
