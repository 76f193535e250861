"""Write the file that resnet.rs reads, and time the same network in eager PyTorch.

    pip install torch torchvision timm
    python examples/resnet.py resnet18.safetensors [--random]

The file holds the weights of timm/resnet18.a1_in1k, which are downloaded, four seeded images and
timm's logits for them. With --random it holds torchvision's ResNet-18 with seeded weights.
"""

import argparse
import copy
import time
from typing import Any

import torch
from safetensors.torch import save_file
from torch.fx.experimental.optimization import fuse


def random_model() -> Any:
    from torchvision.models import resnet18

    model = resnet18()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.bias.normal_(0, 0.1)
            module.weight.uniform_(0.5, 1)
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 2)
    return model


def pretrained_model() -> Any:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True)


def milliseconds(model: Any, images: Any) -> float:
    def each(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            model(images)
        if images.is_cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    each(3)
    return each(max(1, min(200, int(0.3 / each(1))))) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="the .safetensors file to write")
    parser.add_argument("--random", action="store_true", help="download nothing")
    parser.add_argument("--untimed", action="store_true", help="only write the file")
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = (random_model() if options.random else pretrained_model()).eval()
    images = torch.randn(4, 3, 224, 224)
    save_file({**model.state_dict(), "images": images, "logits": model(images)}, options.file)
    if options.untimed:
        return

    torch.backends.cudnn.allow_tf32 = False
    device = "cuda" if torch.cuda.is_available() else "cpu"
    folded = fuse(model)
    forms = [
        ("as loaded", model, torch.contiguous_format),
        ("folded", folded, torch.contiguous_format),
        ("folded, channels last", folded, torch.channels_last),
    ]
    for dtype in [torch.float32, torch.bfloat16]:
        for name, form, layout in forms:
            placed = copy.deepcopy(form).to(device, dtype, memory_format=layout)
            for batch in [1, 64]:
                inputs = images.repeat(16, 1, 1, 1)[:batch].to(device, dtype, memory_format=layout)
                print(f"{dtype}, {name}, batch {batch}: {milliseconds(placed, inputs):.3f} ms")


if __name__ == "__main__":
    main()
