"""Every name that a run stores. Adding a name is compatible; renaming or removing one is not."""

import json
import tarfile

import pytest
from helpers import ROOT

from muda_tf.config.registry import FACTORIES
from muda_tf.storage import migrations, schemas

STORED_NAMES = json.loads((ROOT / "tests" / "stored_names.json").read_text())


@pytest.mark.parametrize("name", STORED_NAMES["schemas"])
def test_schema_keeps_its_stored_keys(name):
    assert (
        set(STORED_NAMES["schemas"][name].split(", ")) <= getattr(schemas, name).attributes.keys()
    )


def test_factories_keep_their_setting_names():
    expected = {
        f"{name}.{setting}"
        for name, settings in STORED_NAMES["settings"].items()
        for setting in settings.split()
        if setting not in migrations.REMOVED_SETTINGS.get(name, "").split()
    }
    actual = {
        f"{name}.{setting}" for name, f in FACTORIES.items() for setting in f.get_parameters()
    }
    assert not STORED_NAMES["settings"].keys() - FACTORIES.keys() and not expected - actual


def test_layers_keep_their_stored_names():
    assert (schemas.ENCODER_LAYER, schemas.CALIBRATED_LAYER) == ("encoder", "calibrated")


def test_schemas_cover_every_key_of_format_2_manifests():
    with tarfile.open(ROOT / "tests" / "format2.tar.xz") as archive:
        stored = [json.load(archive.extractfile(m)) for m in archive if "manifest" in m.name]
    assert len(stored) == 7
    records = {
        "framing": schemas.FRAMING,
        "request": schemas.ARGUMENTS,
        "data": schemas.DATA_DIGESTS,
    }
    for manifest in map(migrations.migrate_manifest, stored):
        for key, schema in records.items():
            assert manifest[key].keys() <= schema.attributes.keys()
