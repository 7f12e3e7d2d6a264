"""Reading configurations, and refusing bad ones by the field's name."""

import re

import psutil
import pytest
import tensorflow as tf
from google.protobuf import text_format

import opdock_tpu_embedding as tpu
from opdock import SchemaError, ops
from opdock_tpu_embedding.config_reading import MAX_CONFIG_BYTES

LIMITS = {"lower": 0, "upper": 1}
UNBUFFERED = {"gradient_accumulation_status": "DISABLED"}
LEGACY = {"features": (), "batch_size_per_tensor_core": 2}


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("config.mode", {"mode": "UNSPECIFIED"}),
        ("config.num_hosts", {"num_hosts": -1}),
        ("config.num_tensor_cores", {"num_tensor_cores": 2**30}),
        ("config.table_descriptor", {"tables": ()}),
        ("table_descriptor[0].name", {"tables": [{"name": ""}]}),
        ("table_descriptor[1].name", {"tables": [{"name": "a"}, {"name": "a"}]}),
        ("table_descriptor[0].vocabulary_size", {"num_hosts": 6}),
        ("table_descriptor[0].dimension", {"tables": [{"dimension": 0}]}),
        ("table_descriptor[0].optimization_parameters", {"tables": [{"algorithm": {}}]}),
        ("table_descriptor[0].num_features", {"tables": [{"num_features": 1}]}),
        ("table_descriptor[0].num_features", LEGACY),
        ("table_descriptor[1] is 't1', which no feature uses", {"tables": [{}, {}]}),
        ("batch_size_per_tensor_core", {"batch_size_per_tensor_core": 2}),
        ("batch_size_per_tensor_core", {"features": ()}),
        ("feature_descriptor[1].table_id", {"features": [(0, [2]), (1, [2])]}),
        ("feature_descriptor[0].input_shape", {"features": [(0, [])]}),
        ("feature_descriptor[0].input_shape", {"features": [(0, [2, 0])]}),
        ("num_cores_per_replica", {"spmd_sharding": {"enabled": True, "num_cores_per_replica": 2}}),
        ("dynamic.tag", {"tables": [{"learning_rate": {"dynamic": {"tag": 1}}}]}),
        (".clipping_limits", {"tables": [{"clipping_limits": {"lower": 1, "upper": 0}}]}),
        (
            "gradient_clipping_limits",
            {"tables": [{"gradient_clipping_limits": LIMITS, **UNBUFFERED}]},
        ),
        ("num_buckets", {"tables": [{"simulated_quantization": {"enabled": True}}]}),
        (
            "simulated_quantization.clipping_limits",
            {"tables": [{"simulated_quantization": {"enabled": True, "num_buckets": 4}}]},
        ),
        ("user_defined_program", {"tables": [{"algorithm": {"user_defined_program": {}}}]}),
    ],
)
def test_bad_config_is_refused_by_field(make_config, field, fields):
    with pytest.raises(SchemaError, match=f"^ConfigureTPUEmbedding: .*{re.escape(field)}"):
        ops.ConfigureTPUEmbedding(config=make_config(**fields)).call()
    assert not ops.IsTPUEmbeddingInitialized().call()[0]


@pytest.mark.parametrize("config", [b"", b"\xff\xff", "mode: TRAINING", 7, None])
def test_what_is_no_config_is_refused(config):
    with pytest.raises(SchemaError, match="config"):
        ops.ConfigureTPUEmbedding(config=config).call()


def test_message_and_bytes_make_equal_builders(make_config):
    config = make_config()
    from_message = ops.ConfigureTPUEmbedding().config(config)
    assert from_message == ops.ConfigureTPUEmbedding(config=config.SerializeToString())
    config.num_hosts = 2
    assert from_message != ops.ConfigureTPUEmbedding(config=config)


@pytest.mark.parametrize(
    "saved",
    [
        lambda config: config.SerializeToString(),
        lambda config: text_format.MessageToBytes(config),
        lambda config: f"# naïve\n{config}".replace("\n", "\r\n").encode("utf-8-sig"),
    ],
    ids=["binary", "text", "text with a BOM and CRLF"],
)
def test_read_config(make_config, tmp_path, saved):
    (tmp_path / "config").write_bytes(saved(make_config()))
    assert tpu.read_config(tmp_path / "config") == make_config()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"mode: TRAINING\nnum_host: 1", "2:1.*num_host"),
        (b"mode: TRAINING", "table_descriptor"),
        ("mode: TRAINING".encode("utf-16"), "UTF-8"),
        (b"\x10\x02\x0a\x7f", "serialized"),
        (b" " * (MAX_CONFIG_BYTES + 1), "limit of 16 MiB"),
    ],
    ids=["empty", "misspelt", "invalid", "UTF-16", "cut short", "huge"],
)
def test_read_config_names_the_file_and_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.pb").write_bytes(content)
    with pytest.raises(SchemaError, match=rf"bad\.pb: .*{cause}"):
        tpu.read_config(tmp_path / "bad.pb")


@pytest.mark.parametrize(
    ("form", "shapes"),
    [
        ("feature_descriptor", [(100, 5, 128), (200, 5, 20, 128), (50, 128), (100, 2, 3, 128)]),
        ("num_features", [(768, 128), (512, 128)]),
    ],
)
def test_real_configs_with_an_18_gb_table(models, form, shapes):
    config = tpu.read_config(models / "tpu_embedding_configs" / f"{form}_form.textproto")
    tf.constant(0)
    before = psutil.Process().memory_info().rss
    ops.ConfigureTPUEmbedding(config=config).call()
    assert psutil.Process().memory_info().rss - before < 50e6
    with tf.Graph().as_default():
        inst = ops.RecvTPUEmbeddingActivations(config=config, num_outputs=len(shapes)).build()
    assert [output.shape for output in inst.outputs] == shapes
