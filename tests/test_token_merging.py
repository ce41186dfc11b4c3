import keras
import keras_hub
import numpy as np
import pytest

from muda_tf.backbones.encoder import Encoder
from muda_tf.backbones.token_merging import Tokens
from muda_tf.errors import UserError
from muda_tf.networks import build_frozen_network

CLASS_NAMES = ["a", "b"]


def group_tokens_in_numpy(values, attention, count):
    """Return the groups of one image's tokens, of which the first is the class token."""
    directions = values / np.linalg.norm(values, axis=1, keepdims=True)
    destinations, candidates = np.arange(2, len(values), 2), np.arange(1, len(values), 2)
    cosines = directions[candidates] @ directions[destinations].T
    sources = np.argsort((1 - cosines.max(1)) * attention[candidates])[:count]
    groups = {token: [token] for token in range(len(values)) if token not in candidates[sources]}
    for source in sources:
        groups[destinations[cosines[source].argmax()]].append(candidates[source])
    return list(groups.values())


@pytest.mark.parametrize("seed", range(3))
def test_merge_matches_numpy_reference(seed):
    rng = np.random.default_rng(seed)
    values, attention = rng.normal(size=(2, 17, 5)), rng.uniform(0.1, 1, (2, 17))
    inputs = [keras.ops.convert_to_tensor(array, "float32") for array in (values, attention)]
    tokens = Tokens(inputs[0], prefix_length=1).merge(*inputs, fraction=0.25)
    for image in range(2):
        for index, group in enumerate(group_tokens_in_numpy(values[image], attention[image], 4)):
            members = values[image, group]
            length = np.linalg.norm(members, axis=1).mean()
            expected = members.sum(0) / np.linalg.norm(members.sum(0)) * length
            assert tokens.sizes[image, index] == len(group)
            np.testing.assert_allclose(tokens.values[image, index], expected, atol=1e-5)
            unmerged = tokens.unmerge(tokens.values).numpy()[image, group]
            np.testing.assert_allclose(unmerged, [expected] * len(group), atol=1e-5)


def test_merging_is_lossless_for_identical_patches(backbones, tmp_path):
    """Without position embeddings, all patches of a blank image are identical."""
    backbone = keras_hub.models.Backbone.from_preset(str(backbones / "dinov2"))
    for weight in backbone.embeddings.weights:
        if "position" in weight.path:
            weight.assign(0 * weight)
    backbone.save_to_preset(str(tmp_path / "flat"))
    blank = np.full((2, 32, 32, 3), [[[[40]]], [[[200]]]], "float32")
    unmerged, merging = (
        build_frozen_network(
            CLASS_NAMES, str(tmp_path / "flat"), 32, ensemble=True, merged_share=share
        )
        for share in (0.0, 0.25)
    )
    encoders = [Encoder(network.encoder, network.framing) for network in (unmerged, merging)]
    np.testing.assert_allclose(encoders[1].encode(blank), unmerged.encoder(blank), atol=1e-4)
    assert encoders[0].cache_name != encoders[1].cache_name
    alone, batched = encoders[1].encode(blank[:1]), encoders[1].encode(blank)[:1]
    np.testing.assert_allclose(alone, batched, atol=1e-5)


def test_frozen_network_rejects_merged_share_above_half(backbones):
    with pytest.raises(UserError, match="at most 0.5"):
        build_frozen_network(CLASS_NAMES, str(backbones / "dinov2"), 32, merged_share=0.6)
