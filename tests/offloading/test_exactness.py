import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tracereel
from simulator.models.skeleton import Skeleton
from simulator.offloading.trial import Trial
from tests.models import (
    DISTILGPT2,
    GPT2,
    SMOLLM2,
    decode_logits,
    edit_config,
    edited_checkpoint,
    hub_folder,
    ids,
    llama_config,
    reference,
    save_mimi,
    save_model,
    smallest,
    with_own_code,
)

SMALL = {"vocab_size": 257, "hidden_size": 36, "num_hidden_layers": 3, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (GPT2, "auto"),
        (DISTILGPT2, "auto"),
        *(pytest.param(SMOLLM2, dtype, marks=pytest.mark.slow) for dtype in ("auto", "float32")),
    ],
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
        transformers.MixtralConfig(
            **SMALL | {"hidden_size": 32}, intermediate_size=48, num_key_value_heads=1, num_local_experts=12
        ),
        transformers.RwkvConfig(vocab_size=257, hidden_size=36, num_hidden_layers=3, rescale_every=0),
    ],
    ids=lambda config: config.model_type,
)
def test_other_families_with_odd_sizes_at_the_smallest_budget(tmp_path, config):
    folder = save_model(tmp_path, config)
    expected = decode_logits(reference(folder))
    for gpu in (smallest(folder), "80%"):
        assert torch.equal(decode_logits(tracereel.load(folder, gpu=gpu)), expected)


def test_a_tensor_that_loading_leaves_without_values_is_refused_only_when_used(tmp_path):
    folder, sound = save_mimi(tmp_path / "causal", True), torch.linspace(0, 900, 4000).sin().view(1, 1, -1)
    expected = reference(folder, transformers.AutoModel)(sound).audio_values
    assert torch.equal(tracereel.load(folder, gpu=smallest(folder))(sound).audio_values, expected)
    with pytest.raises(tracereel.TracereelError, match=r"layers\.0\.padding_right, which is neither stored"):
        tracereel.load(save_mimi(tmp_path / "centred", False))(sound)


def test_a_codec_gets_a_sample_with_its_channels(cli, tmp_path):
    result = cli("offload", save_mimi(tmp_path / "model", True), "--check", "--tokens", 1)
    assert result.returncode == 0, result.stderr


def test_auto_class_chooses_the_head(llama):
    model = tracereel.load(llama, auto_class=transformers.AutoModel)
    assert torch.equal(model(ids())[0], reference(llama, transformers.AutoModel)(ids())[0])


def test_weights_that_the_config_ties_but_the_file_holds_apart_stay_apart(tmp_path):
    folder = save_model(tmp_path, llama_config())
    edit_config(folder, tie_word_embeddings=True)
    assert torch.equal(decode_logits(tracereel.load(folder)), decode_logits(reference(folder)))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("options", [{}, {"policy": "farthest", "prefetch": 2}])
def test_the_model_is_exact_after_an_exception_in_a_layer(llama, error, options):
    def fail(*_):
        raise error

    model = tracereel.load(llama, **options)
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
    with edited_checkpoint(folder) as tensors:
        del tensors["model.norm.weight"]
        tensors["lm_head.weight"] = torch.zeros(3, 3)
    with pytest.raises(tracereel.TracereelError, match=r"lm_head.weight has shape.*model.norm.weight is missing"):
        tracereel.load(folder)


def test_loading_leaves_the_checkpoint_and_the_random_state_alone(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "copy")
    state = torch.get_rng_state()
    decode_logits(tracereel.load(folder))
    assert torch.equal(torch.get_rng_state(), state)
    assert {p.name: p.read_bytes() for p in folder.iterdir()} == {p.name: p.read_bytes() for p in llama.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "named_class"),
    [
        ("google-t5/t5-small", "auto", "T5ForConditionalGeneration"),
        ("google-t5/t5-small", "float16", "T5ForConditionalGeneration"),
        ("google-bert/bert-base-uncased", "auto", "BertForMaskedLM"),
        ("google/vit-base-patch16-224", "auto", "ViTForImageClassification"),
        ("openai/whisper-tiny", "auto", "WhisperForConditionalGeneration"),
        ("microsoft/resnet-50", "auto", "ResNetForImageClassification"),
    ],
)
def test_every_kind_of_model_is_bit_identical_from_the_smallest_budget_up(name, dtype, named_class):
    folder, cpu = hub_folder(name), torch.device("cpu")
    trial = Trial.of(Skeleton.of(folder, dtype), "translate English to German: A big model.", 2)
    whole = reference(folder, getattr(transformers, named_class), dtype)
    expected = trial.run(whole, cpu, lambda: None, keep=True)
    for options in (
        {"gpu": smallest(folder, dtype=dtype), "cpu": 0},
        {},
        {"gpu": "80%", "policy": "farthest", "prefetch": 1},
    ):
        model = tracereel.load(folder, dtype=dtype, **options)
        assert type(model) is type(whole)
        assert [p.dtype for p in model.parameters()] == [p.dtype for p in whole.parameters()]
        outputs = trial.run(model, cpu, lambda: None, keep=True)
        assert len(outputs) == len(expected) == 2
        assert all(map(torch.equal, outputs, expected))


def test_a_bin_checkpoint_loads_like_a_safetensors_one(llama, tmp_path):
    shutil.copy(llama / "config.json", tmp_path)
    torch.save(reference(llama).state_dict(), tmp_path / "pytorch_model.bin")
    assert torch.equal(tracereel.load(tmp_path)(ids()).logits, reference(llama)(ids()).logits)


@pytest.mark.parametrize("dtype", ["auto", "float64"])
def test_a_bin_checkpoint_of_transposed_views_computes_as_from_pretrained_does(llama, tmp_path, dtype):
    shutil.copy(llama / "config.json", tmp_path)
    state = {name: tensor.t().contiguous().t() for name, tensor in reference(llama).state_dict().items()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    whole = reference(tmp_path, dtype=dtype)
    for cpu in (0, "100%"):
        model = tracereel.load(tmp_path, cpu=cpu, dtype=dtype)
        assert [each.stride() for each in model.parameters()] == [each.stride() for each in whole.parameters()]
        assert torch.equal(decode_logits(model), decode_logits(whole))


def test_a_transformers_model_can_be_offloaded_from_memory_or_from_the_meta_device(llama):
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(llama)).eval()
    expected = reference(llama)(ids()).logits
    assert torch.equal(tracereel.offload(skeleton, checkpoint=llama)(ids()).logits, expected)
    assert torch.equal(decode_logits(tracereel.offload(reference(llama))), decode_logits(reference(llama)))


def test_an_offloaded_model_saves_all_its_weights(tmp_path):
    folder = save_model(tmp_path / "a", llama_config(tie_word_embeddings=True))
    tracereel.load(folder, gpu=smallest(folder)).save_pretrained(tmp_path / "b")
    saved, original = (load_file(path / "model.safetensors") for path in (tmp_path / "b", folder))
    torch.testing.assert_close(saved, original, rtol=0, atol=0)


def test_a_meta_tensor_that_remote_code_hides_is_refused_when_used(llama, tmp_path, monkeypatch):
    methods = (
        "    def post_init(self):\n"
        "        import torch\n"
        "        super().post_init()\n"
        "        table = torch.eye(self.config.vocab_size)\n"
        "        self.lm_head.register_forward_hook(lambda module, args, logits: logits @ table)\n"
    )
    model = tracereel.load(with_own_code(llama, tmp_path, monkeypatch, methods), trust_remote_code=True)
    with pytest.raises(tracereel.TracereelError, match=r"uses a tensor in lm_head\._forward_hooks"):
        model(ids())


def test_remote_code_runs_only_on_the_flag(llama, tmp_path, monkeypatch):
    folder = with_own_code(llama, tmp_path, monkeypatch)
    with pytest.raises(tracereel.TracereelError, match="trust-remote-code"):
        tracereel.load(folder)
    assert not (tmp_path / "ran").exists()
    model = tracereel.load(folder, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"
    assert torch.equal(model(ids()).logits, reference(llama)(ids()).logits)
