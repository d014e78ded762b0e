import json
import pickle
import shutil
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from helpers import python, reference

import calm_jax
from calm_jax import InputError
from calm_jax.io.torch_pickle import _tensor, read_torch_file

SOURCE = reference("energy-k2-gqa") / "calm"


@pytest.fixture
def tensors():
    return read_torch_file(SOURCE / "pytorch_model.bin")


@pytest.fixture
def write(tmp_path):
    def write(tensors, shards=1, **changes):
        shutil.copy(SOURCE / "tokenizer.json", tmp_path)
        config = json.loads((SOURCE / "config.json").read_text()) | changes
        (tmp_path / "config.json").write_text(json.dumps(config))
        files = {name: f"part-{i % shards}.safetensors" for i, name in enumerate(tensors)}
        for file in set(files.values()):
            part = {name: tensors[name].copy() for name in files if files[name] == file}
            safetensors.numpy.save_file(
                part, tmp_path / (file if shards > 1 else "model.safetensors")
            )
        if shards > 1:
            (tmp_path / "model.safetensors.index.json").write_text(
                json.dumps({"weight_map": files})
            )
        return tmp_path

    return write


def same_weights(folder, dtype="float32"):
    models = (calm_jax.load(path, dtype=dtype).model for path in (folder, SOURCE))
    return jax.tree.all(jax.tree.map(np.array_equal, *models))


@pytest.mark.parametrize(
    "dropped", ["mlp_generator", "generative_head", "lm_head_weight", "encoder.embed_tokens"]
)
def test_tied_tensors_load_under_either_name(write, tensors, dropped):
    kept = {name: tensor for name, tensor in tensors.items() if dropped not in name}
    assert len(kept) < len(tensors)
    assert same_weights(write(kept, shards=3))


def test_bfloat16_files(write, tensors):
    assert same_weights(write({k: v.astype(jnp.bfloat16) for k, v in tensors.items()}), "bfloat16")


@pytest.mark.parametrize(("size", "heads", "noise"), [(1, 1, 3), (3, 8, 64), (8, 2, 1)])
def test_any_block_size_head_count_and_noise_size(write, tensors, size, heads, noise):
    shapes = {
        "squeeze_layer.weight": (24, 24 * size),
        "expand_layer.weight": (24 * size, 24),
        "expand_layer.bias": (24 * size,),
        "embed_proj.0.weight": (64, 32 * size),
        "noise_embd.weight": (32, noise),
        "k_proj.weight": (32, 32),
        "v_proj.weight": (32, 32),
    }
    for name in tensors:
        for ending, shape in shapes.items():
            if name.endswith(ending):
                tensors[name] = np.resize(tensors[name], shape)
    sizes = {"num_attention_heads": heads, "num_key_value_heads": None, "noise_size": noise}
    loaded = calm_jax.load(write(tensors, patch_size=size, **sizes))
    [output] = calm_jax.generate(loaded.model, loaded.tokenizer, "w1 w2", max_new_tokens=9).outputs
    assert loaded.model.block_size == size
    assert len(output.tokens) == 9 or output.tokens[-1] == loaded.tokenizer.eos


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling"),
        ({"noise_size": 9}, r"noise_embd.weight has the shape \(32, 8\)"),
        ({"num_mlp_layers": 3}, "mlp_blocks.2"),
    ],
)
def test_mismatched_configs_are_refused(write, tensors, changes, message):
    with pytest.raises(InputError, match=message):
        calm_jax.load(write(tensors, **changes))


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with zipfile.ZipFile(tmp_path / "bad.bin", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"a": Payload()}))
    with pytest.raises(InputError, match=r"asks to run _?io\.open"):
        read_torch_file(tmp_path / "bad.bin")
    assert not (tmp_path / "ran").exists()


def test_a_view_cannot_leave_its_storage():
    storage = np.arange(7, dtype=np.float32)
    assert _tensor(storage, 1, (3, 2), (1, 3)).tolist() == [[1, 4], [2, 5], [3, 6]]
    with pytest.raises(ValueError, match="buffer"):
        _tensor(storage, 2, (3, 2), (1, 3))


def test_a_cut_off_file_is_named(tmp_path):
    shutil.copy(SOURCE / "config.json", tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes((SOURCE / "pytorch_model.bin").read_bytes()[:9999])
    with pytest.raises(InputError, match=r"pytorch_model\.bin"):
        calm_jax.load(tmp_path)


def test_a_parent_folder_points_at_its_models():
    with pytest.raises(InputError, match=r"Did you mean .*autoencoder or .*calm"):
        calm_jax.load(SOURCE.parent)


def test_loading_imports_no_data_library():
    script = f"import calm_jax, sys; calm_jax.load({str(SOURCE)!r}); print(*sys.modules)"
    assert not {"torch", "grain", "tensorflow_datasets"} & set(python("-c", script).split())
