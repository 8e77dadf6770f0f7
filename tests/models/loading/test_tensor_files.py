import json

import torch
from safetensors.torch import save_file

from tectum.models.loading.tensor_files import TensorFiles


def test_tensors_of_every_kind_are_read_as_they_were_saved(tmp_path):
    dtypes = [torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64, torch.uint8]
    saved = {str(dtype): torch.arange(15).view(3, 5).to(dtype) for dtype in dtypes}
    saved |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    save_file(saved, tmp_path / "model.safetensors")
    read = dict(TensorFiles([tmp_path / "model.safetensors"]))
    torch.testing.assert_close(read, saved, rtol=0, atol=0)


def test_a_tensor_at_an_odd_address_is_read_too(tmp_path):
    header = json.dumps({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode()
    header = header.ljust(101)
    values = torch.tensor([1.5, -2])
    file = tmp_path / "model.safetensors"
    file.write_bytes(len(header).to_bytes(8, "little") + header + values.numpy().tobytes())
    assert torch.equal(TensorFiles([file])["x"], values)


def test_writing_to_a_tensor_leaves_its_file_alone(tmp_path):
    save_file({"x": torch.ones(4)}, tmp_path / "model.safetensors")
    tensors = TensorFiles([tmp_path / "model.safetensors"])
    tensors["x"].zero_()
    assert TensorFiles([tmp_path / "model.safetensors"])["x"].tolist() == [1, 1, 1, 1]
