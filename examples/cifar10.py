"""An epoch of training on torchvision's CIFAR-10, with pinned memory.

Usage: python examples/cifar10.py FOLDER [--download]
"""

import argparse

import torch
from torchvision import datasets, transforms

from stoker import DataLoader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="the folder that holds cifar-10-batches-py")
    parser.add_argument("--download", action="store_true", help="fetch the data if it is absent")
    options = parser.parse_args()

    augment = transforms.Compose(
        [
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
        ]
    )
    dataset = datasets.CIFAR10(options.folder, transform=augment, download=options.download)
    loader = DataLoader(dataset, batch_size=128, shuffle=True, num_workers=2, pin_memory=True)
    print(loader.explain())

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 5, stride=2),
        torch.nn.ReLU(),
        torch.nn.Flatten(),
        torch.nn.Linear(16 * 14 * 14, 10),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for images, labels in loader:
        images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(
        f"trained on {len(dataset):,} images in {len(loader)} batches; last loss {loss.item():.3f}"
    )


if __name__ == "__main__":
    main()
