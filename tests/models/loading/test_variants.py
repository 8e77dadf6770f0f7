from tectum.models.loading.variants import variant_digests
from tectum.runtime.settings import Settings
from tectum.v1.common_pb2 import ModelIdentity


def test_rounding_and_an_adapters_contents_tell_pods_apart_and_its_folder_does_not(tmp_path):
    def digests(folder, weights=b"weights", config="{}", **settings):
        (path := tmp_path / folder).mkdir()
        (path / "adapter_config.json").write_text(config)
        (path / "adapter_model.safetensors").write_bytes(weights)
        return variant_digests(ModelIdentity(), Settings(lora_modules=(f"a={path}",), **settings))

    def same(one, other):
        return [one[name] == other[name] for name in ("", "a")]

    first = digests("first")
    assert same(first, digests("copy")) == [True, True]
    assert same(first, digests("retrained", weights=b"other")) == [True, False]
    assert same(first, digests("rescaled", config='{"lora_alpha": 1}')) == [True, False]
    assert same(first, digests("rounded", quantization="int8")) == [False, False]
    assert same(first, digests("small cache", kv_cache_dtype="fp8")) == [False, False]
