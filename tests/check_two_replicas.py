"""Run by test_devices.py, since logical devices must be set before TensorFlow starts."""

import sys

import keras
import numpy as np
import tensorflow as tf
from helpers import FixedDropout, assert_same_arrays, build_small_muda, create_blobs

import muda_tf
from muda_tf.devices import select_strategy
from muda_tf.layers.fused import FusedBatchNorm
from muda_tf.mc_dropout import disable_dropout

X, Y, TARGET = create_blobs(512)


def fit_muda(strategy, dropout, source=(X, Y), target=TARGET):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        f = keras.Sequential([keras.Input([4]), keras.layers.Dense(8), FusedBatchNorm()])
        c = keras.Sequential([keras.Input([8]), dropout(), keras.layers.Dense(3)])
        model = muda_tf.MUDA(f, c, mc_samples=4, mix_weight=0.0)  # The prior loss is per replica.
        model.compile(keras.optimizers.SGD(0.3), muda_tf.FusedAdam(0.01))
    model.fit(muda_tf.data.pair_domains(source, target, 512), steps_per_epoch=3, verbose=0)
    return model


def check_update_and_evaluation_match_one_replica(mirrored):
    masks = 2.0 * np.random.default_rng(0).integers(0, 2, (4, 8))

    class TargetOnlyDropout(FixedDropout):
        def call(self, inputs, training=False):
            return super().call(inputs, training and inputs.shape[0] == 4 * self.rows)

    one = fit_muda(tf.distribute.get_strategy(), lambda: TargetOnlyDropout(masks, 512))
    two = fit_muda(mirrored, lambda: TargetOnlyDropout(masks, 256))
    assert_same_arrays(
        [v.numpy() for v in one.trainable_weights], [v.numpy() for v in two.trainable_weights], 1e-4
    )
    loss, accuracy = two.evaluate(X[:101], Y[:101], batch_size=20, verbose=0)
    assert abs(loss - two.loss(Y[:101], two(X[:101]))) < 1e-5
    assert abs(accuracy - np.mean(two(X[:101]).numpy().argmax(1) == Y[:101])) < 1e-6


def check_dropout_masks_differ(mirrored):
    model = fit_muda(mirrored, lambda: keras.layers.Dropout(0.5))

    def sample_mask():
        model.begin_step(((X, Y), ()))
        return model.classifier.layers[0](tf.ones([4, 8]), training=True)

    first, second = mirrored.experimental_local_results(
        tf.function(lambda: mirrored.run(sample_mask))()
    )
    assert not np.array_equal(first, second)


def check_disable_dropout_is_per_replica(mirrored):
    """Replica threads switch at BatchNorm, so one exits the context while the other is in it."""
    with mirrored.scope():
        model = keras.Sequential([keras.Input([4]), FusedBatchNorm(), keras.layers.Dropout(0.5)])

    def detect_dropout():
        with disable_dropout(model):
            undropped = model(X, training=True)
        return [tf.reduce_any(output == 0) for output in (undropped, model(X, training=True))]

    dropped = mirrored.experimental_local_results(
        tf.function(lambda: mirrored.run(detect_dropout))()
    )
    assert np.array_equal(dropped, [[False, True]] * 2)


def check_pretrain_pads_short_batches(mirrored):
    with mirrored.scope():
        model = build_small_muda()
    for source in (tf.data.Dataset.from_tensor_slices((X[:17], Y[:17])).batch(16), (X[:1], Y[:1])):
        assert np.isfinite(model.pretrain(source, verbose=0).history["loss"]).all()
    assert int(model.pretrain_steps_done.numpy()) == 3
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def check_batch_norm_skips_all_reduce_for_feature_maps(mirrored):
    def is_synchronized(shape):
        with mirrored.scope():
            norm = FusedBatchNorm()
            norm.build(shape)

        def normalize_replica_id():
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            return norm(tf.fill(shape, tf.cast(replica, tf.float32)), training=True)

        outputs = tf.function(lambda: mirrored.run(normalize_replica_id))()
        means = mirrored.experimental_local_results(norm.moving_mean.value)
        synchronized = np.abs(mirrored.experimental_local_results(outputs)).mean() > 0.5
        assert np.allclose(*means) == synchronized
        return synchronized

    assert (
        not is_synchronized([8, 2, 2, 16])
        and is_synchronized([2, 2, 2, 16])
        and is_synchronized([8, 16])
    )


if __name__ == "__main__":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
    for batch_size, is_compute_bound, replicas in ((64, True, 2), (96, True, 3), (96, False, 1)):
        assert select_strategy(batch_size, 0, is_compute_bound).num_replicas_in_sync == replicas
    strategy = select_strategy(64, 2, is_compute_bound=False)
    check_batch_norm_skips_all_reduce_for_feature_maps(strategy)
    check_update_and_evaluation_match_one_replica(strategy)
    check_dropout_masks_differ(strategy)
    check_disable_dropout_is_per_replica(strategy)
    check_pretrain_pads_short_batches(strategy)
    gin = ["PRETRAIN_STEPS=4", "STEPS=4", "Recipe.cosine_decay=True", "Recipe.snapshots=2"]
    muda_tf.train("moons", sys.argv[1], gin=[*gin, "Recipe.replicas=2"], report=False)
