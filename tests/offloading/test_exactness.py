import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tracereel
from simulator.offloading.loading import prepare
from simulator.offloading.planner import smallest_gpu_budget
from tests.models import DISTILGPT2, GPT2, SMOLLM2, decode_logits, hub_folder, ids, llama_config, reference, save_model

SMALL = {"vocab_size": 257, "hidden_size": 36, "num_hidden_layers": 3, "num_attention_heads": 2}


def smallest(folder, **options):
    return smallest_gpu_budget(prepare(folder, **options).structure.demand())


@pytest.mark.parametrize(
    ("name", "dtype"), [(GPT2, "auto"), (DISTILGPT2, "auto"), (SMOLLM2, "auto"), (SMOLLM2, "float32")]
)
def test_real_models_are_bit_identical_decode_steps_included(name, dtype):
    folder = hub_folder(name)
    whole = reference(folder, dtype=dtype)
    expected = decode_logits(whole), whole(ids()).logits
    for gpu, cpu in (("256MB", "128MB"), (None, None), (smallest(folder, dtype=dtype), 0)):
        model = tracereel.load(folder, gpu=gpu, cpu=cpu, dtype=dtype)
        assert model.dtype == whole.dtype
        assert torch.equal(decode_logits(model), expected[0])
        assert torch.equal(model(ids()).logits, expected[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cpu", [0, "30%", "100%"])
def test_a_sharded_checkpoint_in_each_dtype(llama, dtype, cpu):
    model = tracereel.load(llama, cpu=cpu, dtype=dtype)
    assert torch.equal(decode_logits(model), decode_logits(reference(llama, dtype=dtype)))


@pytest.mark.parametrize(
    "config",
    [
        transformers.GPTNeoXConfig(**SMALL, intermediate_size=50),
        transformers.OPTConfig(**SMALL, ffn_dim=50, word_embed_proj_dim=20),
        transformers.Qwen3Config(**SMALL, intermediate_size=50, num_key_value_heads=1, tie_word_embeddings=True),
        transformers.GemmaConfig(**SMALL, intermediate_size=50, num_key_value_heads=1, head_dim=18),
    ],
    ids=lambda config: config.model_type,
)
def test_other_families_with_odd_sizes_at_the_smallest_budget(tmp_path, config):
    folder = save_model(tmp_path, config)
    model = tracereel.load(folder, gpu=smallest(folder))
    assert torch.equal(decode_logits(model), decode_logits(reference(folder)))


def test_auto_class_chooses_the_head(llama):
    model = tracereel.load(llama, auto_class=transformers.AutoModel)
    assert torch.equal(model(ids())[0], reference(llama, transformers.AutoModel)(ids())[0])


def test_weights_that_the_config_ties_but_the_file_holds_apart_stay_apart(tmp_path):
    folder = save_model(tmp_path, llama_config())
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(decode_logits(tracereel.load(folder)), decode_logits(reference(folder)))


def test_a_layer_that_returns_its_own_weights_keeps_them_after_the_slot_is_reused(llama):
    prepared = prepare(llama, gpu=smallest(llama))
    layer = prepared.model.model.layers[0]
    layer.forward = lambda: layer.mlp.up_proj.weight[:2]
    prepared.start()
    rows = layer()
    prepared.model.lm_head(torch.ones(64))
    assert torch.equal(rows, reference(llama).model.layers[0].mlp.up_proj.weight[:2])


def test_a_weight_used_outside_its_layer_raises_by_name(llama):
    weight = tracereel.load(llama).model.layers[5].mlp.up_proj.weight
    with pytest.raises(tracereel.TracereelError, match=r"model\.layers\.5\.mlp\.up_proj\.weight is offloaded"):
        torch.nn.functional.linear(torch.ones(64), weight)


def test_a_view_of_the_slot_that_is_kept_stops_the_next_layer(llama):
    model, kept = tracereel.load(llama), []
    model.model.layers[4].mlp.register_forward_hook(lambda mlp, *_: kept.append(mlp.up_proj.weight[0]))
    with pytest.raises(tracereel.TracereelError, match="still in use"):
        model(ids())


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_model_is_exact_after_an_exception_in_a_layer(llama, error):
    def fail(*_):
        raise error

    model = tracereel.load(llama)
    hook = model.model.layers[4].mlp.register_forward_hook(fail)
    with pytest.raises(error):
        model(ids())
    hook.remove()
    assert torch.equal(decode_logits(model), decode_logits(reference(llama)))


def test_threads_that_share_a_model_take_turns(llama):
    model, whole = tracereel.load(llama), reference(llama)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda length: model(ids(length)).logits, range(2, 14)))
    assert all(torch.equal(logits, whole(ids(logits.shape[1])).logits) for logits in results)


def test_a_model_loaded_in_inference_mode_runs_outside_it(llama):
    with torch.inference_mode():
        model = tracereel.load(llama)
        inside = decode_logits(model)
    assert torch.equal(decode_logits(model), inside)


def test_missing_and_misshapen_tensors_are_all_named(tmp_path):
    folder = save_model(tmp_path, llama_config())
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del tensors["model.norm.weight"]
    tensors["lm_head.weight"] = torch.zeros(3, 3)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(tracereel.TracereelError, match=r"model.norm.weight is missing.*lm_head.weight has shape"):
        tracereel.load(folder)


def test_loading_leaves_the_checkpoint_and_the_random_state_alone(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "copy")
    state = torch.get_rng_state()
    decode_logits(tracereel.load(folder))
    assert torch.equal(torch.get_rng_state(), state)
    assert {p.name: p.read_bytes() for p in folder.iterdir()} == {p.name: p.read_bytes() for p in llama.iterdir()}
