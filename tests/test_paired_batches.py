import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same_arrays

from muda_tf import Framing, data
from muda_tf.data.appearance_augment import refit
from muda_tf.data.sampling import resample_classes, split_validation
from muda_tf.data.task import LabelledDomain
from muda_tf.estimators.neighbours import find_mutual_neighbours


def create_indexed_domain(count):
    return np.arange(count, dtype="float32")[:, None], np.arange(count)


def take_arrays(batches, count):
    return tf.nest.flatten(list(batches.take(count).as_numpy_iterator()))


@pytest.mark.parametrize(
    ("sizes", "form"),
    [((40, 3), "arrays"), ((1, 20), "arrays"), ((1, 20), "examples"), ((5, 64), "batches")],
)
def test_pair_domains_gives_full_batches_and_reshuffles_each_epoch(sizes, form):
    source, target = create_indexed_domain(sizes[0]), create_indexed_domain(sizes[1])[0]
    if form != "arrays":
        source, target = map(tf.data.Dataset.from_tensor_slices, (source, target))
    if form == "batches":
        source, target = source.batch(7), target.batch(7)
    parts = take_arrays(data.pair_domains(source, target, 8), 24)
    assert {len(part) for part in parts} == {8}
    source_x, source_y, target_x = (np.concatenate(parts[i::3]).ravel() for i in range(3))
    np.testing.assert_array_equal(source_x, source_y)
    for values, size in zip((source_x, target_x), sizes, strict=True):
        epochs = values[: 3 * size].reshape(3, size)
        assert (np.sort(epochs) == np.arange(size)).all()
        assert size < 20 or (epochs[0] != epochs[1]).any()


@pytest.mark.parametrize("augment", [data.shift(), data.warp()])
def test_pair_domains_depends_only_on_seed_and_step(augment):
    images = np.random.default_rng(0).integers(0, 255, (11, 8, 8, 1), dtype="uint8")

    def create_batches(**options):
        return data.pair_domains((images, np.arange(11)), images[:7], 4, augment=augment, **options)

    assert_same_arrays(
        take_arrays(create_batches(seed=3).skip(5), 4),
        take_arrays(create_batches(seed=3, first_step=5), 4),
    )
    assert not np.array_equal(
        take_arrays(create_batches(seed=3), 1)[0], take_arrays(create_batches(seed=4), 1)[0]
    )


def test_shift_translates_each_image_by_independent_integer_offsets():
    images = np.zeros((400, 9, 9, 1), "float32")
    images[:, 4, 4] = 255
    shifted = data.shift(2)(tf.constant(images), tf.constant([0, 1])).numpy()
    _, rows, columns, _ = np.nonzero(shifted == 255)
    assert len(rows) == 400
    assert set(zip(rows, columns, strict=True)) == {
        (r, c) for r in range(2, 7) for c in range(2, 7)
    }


def test_refit_pads_with_background_colour_when_shrinking():
    images = np.full((1, 20, 20, 1), 200, "float32")
    images[:, :, 6:14] = 0  # The foreground touches two edges.
    shrunk = refit(0.5)(images, tf.zeros([2], tf.int64)).numpy()
    assert np.sum(200 - shrunk) / np.sum(200 - images) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("factory", [data.crop_and_flip, data.resized_crop_and_flip])
def test_photo_augmentation_differs_within_batch(factory):
    image = np.random.default_rng(0).integers(0, 255, (1, 24, 24, 3), dtype="uint8")
    batches = data.pair_domains((image, [0]), image, 16, augment=factory(16))
    views = take_arrays(batches, 1)[0]
    assert views.shape == (16, 16, 16, 3) and len({view.tobytes() for view in views}) > 8


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (create_indexed_domain(4), create_indexed_domain(4), "no labels"),
        (create_indexed_domain(4), np.zeros((0, 1)), "empty"),
        ((np.zeros((4, 1)), np.eye(4)), np.zeros((4, 1)), "class index"),
        ((np.zeros((4, 1)), np.zeros(3)), np.zeros((4, 1)), "differ in length"),
    ],
)
def test_pair_domains_rejects_invalid_domain(source, target, message):
    with pytest.raises(ValueError, match=message):
        data.pair_domains(source, target)


@pytest.mark.parametrize("seed", range(20))
def test_split_validation_keeps_duplicates_together_and_trains_every_class(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 150, 300)
    labels = np.append(np.where(rng.random(299) < 0.9, groups[:299] % 4, 0), 4)
    train, test = split_validation(LabelledDomain(groups, labels), seed, list(map(str, groups)))
    assert len(test.inputs) and len(train.inputs) + len(test.inputs) == 300
    assert not set(train.inputs) & set(test.inputs)
    assert set(train.labels) == set(range(5))


def test_resample_classes_gives_half_and_skewed_priors():
    domain = LabelledDomain(np.arange(1000), np.arange(1000) % 10)
    assert len(set(resample_classes(domain, 10, "half").labels)) == 5
    counts = np.bincount(resample_classes(domain, 10, "skewed").labels)
    assert (counts.max(), counts.min()) == (100, 10)


def test_mutual_neighbours_of_rare_class_exclude_other_classes():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [100, 100, 2])
    features = 10 * np.eye(16)[labels] + rng.normal(size=(202, 16))
    table = find_mutual_neighbours(features, 5, num_classes=3)
    assert (labels[table] == labels[:, None]).all()
    assert (table != np.arange(202)[:, None]).mean() > 0.7


@pytest.mark.parametrize("shape", [(3, 16, 20, 1), (5, 50, 41, 3)])
def test_framing_resizes_batch_as_individual_images(shape):
    images, framing = np.random.default_rng(0).integers(0, 256, shape, np.uint8), Framing(28)

    np.testing.assert_array_equal(framing.resize(images), [framing.resize(x) for x in images])
