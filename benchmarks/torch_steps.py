"""MUDA's step in PyTorch, twice: as the authors describe it, and tuned on built-in layers."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import cross_entropy

Step = Callable[[], object]


class Bottleneck(nn.Module):
    """A block of ResNet-50, with torchvision's names for its weights."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _build_conv_norm(inputs, width, 1)
        self.conv2, self.bn2 = _build_conv_norm(width, width, 3, stride)
        self.conv3, self.bn3 = _build_conv_norm(width, 4 * width, 1)
        shortcut = _build_conv_norm(inputs, 4 * width, 1, stride) if inputs != 4 * width else ()
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        return self.bn3(self.conv3(y)).add_(self.downsample(x)).relu_()


def _build_conv_norm(
    inputs: int, outputs: int, size: int, stride: int = 1
) -> tuple[nn.Module, ...]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def build_resnet50() -> list[nn.Module]:
    """Return ResNet-50's layers, with the paper's dropout before each stage."""
    layers, inputs = (
        [*_build_conv_norm(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), nn.ReLU(inplace=True)],
        64,
    )
    for width, blocks, rate in (64, 3, 0.0), (128, 4, 0.1), (256, 6, 0.1), (512, 3, 0.5):
        layers += [nn.Dropout(rate), Bottleneck(inputs, width, 1 if width == 64 else 2)]
        layers += [Bottleneck(4 * width, width, 1) for _ in range(blocks - 1)]
        inputs = 4 * width
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def build_models(name: str, tuned: bool) -> tuple[nn.Module, nn.Module]:
    """Return F and C. If `tuned`, omit the biases that BatchNorm cancels and pool before ReLU."""

    def build_conv_block(
        inputs: int, outputs: int, size: int, padding: int, pool: bool = True
    ) -> list:
        tail = [nn.ReLU(inplace=True), *([nn.MaxPool2d(2)] if pool else [])]
        layer = nn.Conv2d(inputs, outputs, size, padding=padding, bias=not tuned)
        return [layer, nn.BatchNorm2d(outputs), *(reversed(tail) if tuned else tail)]

    def build_dense_block(inputs: int, outputs: int) -> list:
        layer = nn.Linear(inputs, outputs, bias=not tuned)
        return [layer, nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]

    s, d, flat = nn.Dropout2d(0.1), nn.Dropout(0.4), nn.Flatten()
    if name == "usps":
        f = [*build_conv_block(1, 32, 5, 0), s, *build_conv_block(32, 48, 5, 0), flat]
        c = [
            d,
            *build_dense_block(768, 100),
            d,
            *build_dense_block(100, 100),
            d,
            nn.Linear(100, 10),
        ]
    elif name == "svhn":
        f = [
            *build_conv_block(3, 64, 5, 2),
            s,
            *build_conv_block(64, 64, 5, 2),
            s,
            *build_conv_block(64, 128, 5, 2, pool=False),
            s,
        ]
        f += [flat, *build_dense_block(8192, 3072)]
        c = [d, *build_dense_block(3072, 2048), d, nn.Linear(2048, 10)]
    elif name == "resnet50":
        f, c = (
            build_resnet50(),
            [
                d,
                *build_dense_block(2048, 1000),
                d,
                *build_dense_block(1000, 1000),
                d,
                nn.Linear(1000, 31),
            ],
        )
    else:
        f = [
            *build_conv_block(3, 96, 5, 2),
            s,
            *build_conv_block(96, 144, 3, 1),
            s,
            *build_conv_block(144, 256, 5, 2),
            s,
            flat,
        ]
        c = [*build_dense_block(6400, 512), d, nn.Linear(512, 43)]
    return nn.Sequential(*f), nn.Sequential(*c)


def create_authors_step(name: str, shape: tuple[int, ...], samples: int) -> Step:
    """A joint update, C's update, then F's with M full passes. Dropout is off for L_cls."""
    f, c = build_models(name, tuned=False)
    f_adam, c_adam = (
        torch.optim.Adam(part.parameters(), 2e-4, weight_decay=5e-4) for part in (f, c)
    )
    source, labels, target = _sample_batch(shape)
    model = nn.Sequential(f, c)
    dropouts = [layer for layer in model.modules() if isinstance(layer, nn.Dropout | nn.Dropout2d)]

    def call_model(images: torch.Tensor, dropout: bool) -> torch.Tensor:
        for layer in dropouts:
            layer.train(dropout)
        return model(images)

    def apply_gradients(loss: torch.Tensor, *optimizers: torch.optim.Optimizer) -> None:
        model.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()

    def run_step() -> None:
        apply_gradients(cross_entropy(call_model(source, False), labels), f_adam, c_adam)
        apply_gradients(cross_entropy(call_model(source, False), labels), c_adam)
        loss = cross_entropy(call_model(source, False), labels)
        passes = torch.stack([call_model(target, True).softmax(-1) for _ in range(samples)])
        apply_gradients(loss + _compute_divergence_loss(passes), f_adam)

    return run_step


def create_tuned_step(name: str, shape: tuple[int, ...], samples: int, bfloat16: bool) -> Step:
    """Our estimator: one pass through F per domain, channels-last, fused Adam, no unused grads."""
    f, c = build_models(name, tuned=True)
    f.to(memory_format=torch.channels_last)
    f_adam, c_adam = (
        torch.optim.Adam(part.parameters(), 2e-4, weight_decay=5e-4, fused=True) for part in (f, c)
    )
    source, labels, target = _sample_batch(shape)
    source, target = (x.to(memory_format=torch.channels_last) for x in (source, target))
    first_dropout = [isinstance(layer, nn.Dropout) for layer in c].index(True)
    shared, sampled = c[:first_dropout], c[first_dropout:]

    def run_step() -> None:
        c_adam.zero_grad()
        f_adam.zero_grad()
        with torch.autocast("cpu", enabled=bfloat16):
            features, target_features = f(source), f(target)  # One cast of F's weights.
            loss = cross_entropy(c(features.detach()), labels)
        loss.backward()
        c_adam.step()
        with torch.autocast("cpu", enabled=bfloat16):
            loss = cross_entropy(c(features), labels)
            logits = sampled(shared(target_features).repeat(samples, 1))
        passes = logits.float().softmax(-1).view(samples, len(target), -1)
        (loss + _compute_divergence_loss(passes)).backward(inputs=list(f.parameters()))
        f_adam.step()

    return run_step


def _compute_divergence_loss(passes: torch.Tensor) -> torch.Tensor:
    return (passes.var(0).sum(-1) + 1e-12).sqrt().mean()


def _sample_batch(shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    count, height, width, channels = shape
    source, target = torch.randn(2, count, channels, height, width)
    return source, torch.randint(10, [count]), target
