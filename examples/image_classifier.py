"""Train a classifier on a directory of images: `python examples/image_classifier.py DIRECTORY STORE`.

DIRECTORY has `train/` and `val/`, each with a subdirectory for each class. The first run copies it into STORE.
"""

import argparse
import itertools
from pathlib import Path

import torch
from torch import nn

import feedline as fl

NORMALIZATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def create_model(class_count):
    layers = []
    for input_width, width in itertools.pairwise((3, 16, 32, 64, 128)):
        layers += [nn.Conv2d(input_width, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, class_count))


@torch.no_grad()
def compute_accuracy(model, loader):
    model.eval()
    correct_count = sum((model(batch["image"]).argmax(1) == batch["label"]).sum() for batch in loader)
    return correct_count.item() / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("store", type=Path)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    device, short_side = "cuda" if torch.cuda.is_available() else "cpu", args.size * 8 // 7

    store = fl.open(args.store) if args.store.exists() else fl.write(args.store, args.directory, resize=short_side)
    train = store.splits["train"].decode_images("image", size=args.size, crop="random", flip=True, **NORMALIZATION)
    validation = store.splits["validation"].decode_images("image", size=args.size, resize=short_side, **NORMALIZATION)
    train_loader = fl.DataLoader(train, args.batch_size, shuffle=True, seed=0, drop_last=True, device=device)
    validation_loader = fl.DataLoader(validation, args.batch_size, device=device)

    torch.manual_seed(0)
    model = create_model(len(train.schema["label"].class_names)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, args.epochs * len(train_loader))
    for epoch in range(args.epochs):
        model.train()
        for batch in train_loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
            schedule.step()
        print(f"Epoch {epoch}: validation accuracy {compute_accuracy(model, validation_loader):.1%}")


if __name__ == "__main__":
    main()
