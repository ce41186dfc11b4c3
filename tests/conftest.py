import gc
import os
import random
import re
import shutil
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["HF_HUB_CACHE"] = tempfile.mkdtemp(prefix="muda-test-hub-")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["MUDA_CACHE_DIR"] = os.path.join(os.environ["HF_HUB_CACHE"], "muda")

import muda_tf  # noqa: E402  It chooses kernels before TensorFlow loads.

# isort: split
import numpy as np  # noqa: E402
import pytest  # noqa: E402
import wrapt  # noqa: E402
from PIL import Image  # noqa: E402
from tiny_siglip import write_tiny_siglip  # noqa: E402


@wrapt.when_imported("tensorflow")
def keep_kernel_cache(_):
    """Seeding clears the cache to reset stateful random operations, which nothing here uses.

    Each test would otherwise optimise again every graph that it runs.
    """
    sys.modules["tensorflow.python.pywrap_tfe"].TFE_ContextClearCaches = lambda context: None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports create a million long-lived objects, which every collection would traverse."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def default_teacher():
    """A tiny SigLIP in a private hub cache, under the default teacher's name and revision."""
    config = (Path(__file__).parents[1] / "configs/base/adapt_photos.gin").read_text()
    owner, model, revision = re.search(r"TEACHER = 'hf://(.*)/(.*)@(.*)'", config).groups()
    cache = Path(os.environ["HF_HUB_CACHE"])
    yield write_tiny_siglip(cache / f"models--{owner}--{model}" / "snapshots" / revision)
    shutil.rmtree(cache)


@pytest.fixture(autouse=True)
def private_cache(request, tmp_path, monkeypatch):
    """Runs on photos share the session's cache, so that each encoder is converted once."""
    if "adapt_photos" not in request.fixturenames:
        monkeypatch.setenv("MUDA_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def skip_training(monkeypatch):
    """A function after which a run stops once it has written its manifest."""
    return lambda: monkeypatch.setattr("muda_tf.pipeline._train_and_save", lambda *_: None)


@pytest.fixture
def skip_rendering(monkeypatch):
    """A report builds every figure, and does not rasterise it."""
    monkeypatch.setattr("muda_tf.report.page.render_figure", lambda _: Image.new("RGB", (1, 1)))


@pytest.fixture(autouse=True)
def seed_random_generators():
    """Keras layers draw their default seeds from `random`, so this need not import TensorFlow."""
    random.seed(0)
    np.random.seed(0)
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the real data in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def digit_directories(tmp_path_factory):
    """Real handwritten digits as `source` class directories and a noisier, fainter `target`."""
    from sklearn.datasets import load_digits

    root = tmp_path_factory.mktemp("digits")
    digits, rng = load_digits(), np.random.default_rng(0)
    names = {0: "=1+1", 1: "10", 4: "2", 7: "café, noir"}
    for label, name in names.items():
        for index, image in enumerate(digits.images[digits.target == label][:60] * 15):
            domain = "source" if index < 40 else "target"
            if domain == "target":
                image = 0.6 * image + rng.uniform(0, 60, image.shape)
            (root / domain / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.astype(np.uint8)).save(root / domain / name / f"{index}.png")
    return root


def build_tiny_backbone(family):
    import keras_hub

    models, shape = keras_hub.models, (32, 32, 3)
    if family == "resnet":
        return models.ResNetBackbone(
            [4], [7], [64, 4, 4, 4], [1] * 4, [1, 2, 2, 2], "bottleneck_block"
        )
    if family == "vit":
        return models.ViTBackbone(shape, 8, 4, 2, 8, 16)
    return models.DINOV2Backbone(
        8, 4, 8, 2, 16, image_shape=shape, position_embedding_shape=shape[:2]
    )


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    """Random networks of the real architectures, for 32 pixels, each in a directory of its name."""
    import keras

    keras.utils.set_random_seed(0)
    root, rng = tmp_path_factory.mktemp("backbones"), np.random.default_rng(0)
    for family in ("resnet", "vit", "dinov2"):
        backbone = build_tiny_backbone(family)
        backbone.set_weights([w + rng.uniform(0, 0.1, w.shape) for w in backbone.get_weights()])
        backbone.save_to_preset(str(root / family))
    return root


@pytest.fixture(scope="session")
def photo_directories(tmp_path_factory):
    """Blotchy red, green and blue images: a `source`, and a dimmer `target` and `later`."""
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for domain, light in (("source", 1.0), ("target", 0.8), ("later", 0.8)):
        for name, tint in zip(("red", "green", "blue"), 120 * np.eye(3), strict=True):
            (root / domain / name).mkdir(parents=True)
            for index in range(20):
                pixels = light * (tint + rng.uniform(20, 130, (4, 4, 3)))
                image = Image.fromarray(pixels.astype(np.uint8)).resize((80, 70))
                image.save(root / domain / name / f"{index}.png")
    return root


@pytest.fixture(scope="session")
def adapt_photos(photo_directories, backbones):
    """`muda_tf.adapt` on those images, briefly, and by default with no export or report."""
    short = [f"BACKBONE={str(backbones / 'dinov2')!r}", "frozen_network.size=32"]
    short += ["frozen_network.width=16", "PRETRAIN_STEPS=30", "STEPS=10", "Recipe.snapshots=2"]

    def adapt(output_dir, gin=(), **options):
        paths = {name: photo_directories / name for name in ("source", "target")}
        options = {**paths, "export": False, "report": False, **options}
        return muda_tf.adapt(output_dir=output_dir, gin=[*short, *gin], **options)

    return adapt
