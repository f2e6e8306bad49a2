"""What `from_pretrained` does besides reading the usual weights. `load` does the same, or refuses."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tracereel
from simulator.offloading.tokens import find_tokenizer
from simulator.trace.events import Step
from tests.commands import assert_bad_input
from tests.models import (
    edit_config,
    edited_checkpoint,
    ids,
    llama_config,
    reference,
    save_model,
    smallest,
    with_own_code,
)


@pytest.fixture
def folder(tmp_path):
    return save_model(tmp_path / "model", llama_config())


def test_an_old_checkpoints_generation_settings_are_read_from_its_config(folder):
    (folder / "generation_config.json").unlink()
    edit_config(folder, num_beams=3, no_repeat_ngram_size=1, max_length=12)
    expected = reference(folder).generate(ids())
    assert len(set(expected[0].tolist())) == 12
    assert torch.equal(tracereel.load(folder).generate(ids()), expected)


def test_damaged_generation_settings_are_not_passed_over(folder):
    (folder / "generation_config.json").write_text("{")
    with pytest.raises(tracereel.TracereelError, match=r"Cannot use .*generation_config\.json"):
        tracereel.load(folder)


def test_a_checkpoints_own_generate_runs_only_on_the_flag(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate" / "generate.py").write_text(
        "def generate(model, inputs, max_new_tokens):\n    return model(inputs).logits.argmin(-1)\n"
    )
    own, plain = (reference(folder, trust_remote_code=trusted) for trusted in (True, False))
    options = {"inputs": ids(), "max_new_tokens": 2}
    assert own.generate(**options).shape != plain.generate(**options).shape
    with tracereel.record(tmp_path / "run.jsonl"):
        assert torch.equal(tracereel.load(folder, trust_remote_code=True).generate(**options), own.generate(**options))
    assert torch.equal(tracereel.load(folder).generate(**options), plain.generate(**options))
    (folder / "custom_generate" / "requirements.txt").write_text("not_installed>=1")
    with pytest.raises(tracereel.TracereelError, match=r"custom_generate .*not_installed"):
        tracereel.load(folder, trust_remote_code=True)


def test_trusted_code_replaces_the_stock_class_that_the_config_names(llama, tmp_path, monkeypatch):
    folder = with_own_code(llama, tmp_path, monkeypatch)
    edit_config(folder, architectures=["LlamaForCausalLM"])
    assert type(tracereel.load(folder, trust_remote_code=True)).__name__ == "OwnModel"


def test_the_text_part_of_a_composite_model_has_its_own_dtype(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    text = sizes | {"vocab_size": 256, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=sizes | {"depth": 1, "out_hidden_size": 32})
    folder = save_model(tmp_path, config, transformers.AutoModelForImageTextToText)
    edit_config(folder, dtype="float32", text_config=config.text_config.to_dict() | {"dtype": "bfloat16"})
    assert tracereel.load(folder, auto_class="AutoModelForCausalLM").dtype == reference(folder).dtype == torch.bfloat16


@pytest.mark.parametrize(("in_config", "in_index"), [(None, "bfloat16"), ({"": "bfloat16"}, "float16")])
def test_the_dtype_may_come_from_the_index_or_a_table_of_parts(llama, tmp_path, in_config, in_index):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_config(folder, dtype=in_config)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"metadata": {"dtype": in_index}}))
    assert tracereel.load(folder).dtype == reference(folder).dtype == torch.bfloat16


def test_a_buffer_that_the_class_keeps_in_float32_stays_so(llama, tmp_path, monkeypatch):
    methods = (
        "    _keep_in_fp32_modules_strict = ['shift']\n"
        "    def post_init(self):\n"
        "        self.register_buffer('shift', self.lm_head.weight.new_zeros(4))\n"
        "        super().post_init()\n"
    )
    folder = with_own_code(llama, tmp_path, monkeypatch, methods)
    save_file(reference(llama).state_dict() | {"shift": torch.full([4], 0.1)}, folder / "model.safetensors")
    for load in (reference, tracereel.load):
        stored = load(folder, dtype="bfloat16", trust_remote_code=True).state_dict()["shift"]
        torch.testing.assert_close(stored, torch.full([4], 0.1), rtol=0, atol=0)


def test_of_two_keys_for_one_weight_the_same_one_wins(folder):
    with edited_checkpoint(folder) as tensors:
        tensors["norm.weight"] = 2 * tensors["model.norm.weight"]
    assert torch.equal(tracereel.load(folder)(ids()).logits, reference(folder)(ids()).logits)


def test_the_weights_that_the_config_names_win_over_the_usual_file(folder):
    usual = reference(folder)(ids()).logits
    doubled = {name: 2 * tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(doubled, folder / "other.safetensors")
    edit_config(folder, transformers_weights="other.safetensors")
    expected = reference(folder)(ids()).logits
    assert not torch.equal(expected, usual)
    assert torch.equal(tracereel.load(folder)(ids()).logits, expected)


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors", "absent.safetensors", 7])
def test_the_config_can_name_only_a_file_of_its_folder(folder, tmp_path, name):
    shutil.copy(folder / "model.safetensors", tmp_path / "outside.safetensors")
    edit_config(folder, transformers_weights=name.format(tmp_path) if isinstance(name, str) else name)
    with pytest.raises(tracereel.TracereelError, match="transformers_weights"):
        tracereel.load(folder)


def test_an_adapter_is_refused_where_from_pretrained_would_apply_it(folder, monkeypatch):
    (folder / "adapter_config.json").write_text("{}")
    monkeypatch.setattr("simulator.models.building.is_peft_available", lambda: True)
    with pytest.raises(tracereel.TracereelError, match="PEFT adapter"):
        tracereel.load(folder)
    monkeypatch.setattr("simulator.models.building.is_peft_available", lambda: False)
    with pytest.warns(UserWarning, match="PEFT adapter"):
        tracereel.load(folder)


def test_a_config_that_asks_for_fused_modules_is_refused(folder):
    edit_config(folder, fusion_config={"patch_embeddings": True})
    with pytest.raises(tracereel.TracereelError, match="fusion_config"):
        tracereel.load(folder)
    edit_config(folder, fusion_config={"patch_embeddings": False})
    assert torch.equal(tracereel.load(folder)(ids()).logits, reference(folder)(ids()).logits)


def test_csms_depth_decoder_gets_its_own_settings(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    shared = sizes | heads | {"num_codebooks": 4, "vocab_size": 16}
    codec = sizes | {"num_filters": 4, "upsample_groups": 32, "num_quantizers": 4, "codebook_size": 16}
    config = transformers.CsmConfig(
        **shared,
        text_vocab_size=128,
        pad_token_id=1,
        depth_decoder_config=shared | {"backbone_hidden_size": 32},
        codec_config=codec | {"model_type": "mimi"},
    )
    torch.manual_seed(0)
    saved = transformers.CsmForConditionalGeneration(config)
    # Settings that are marked as derived from the config lose their extra keys on loading.
    saved.generation_config = transformers.GenerationConfig(pad_token_id=1)
    saved.depth_decoder.generation_config.update(do_sample=True, temperature=5.0)
    saved.save_pretrained(tmp_path)

    def speak(model):
        torch.manual_seed(0)
        return model.generate(ids(), max_new_tokens=3)

    whole = reference(tmp_path, transformers.CsmForConditionalGeneration)
    assert whole.depth_decoder.generation_config.temperature == 5.0
    expected = speak(whole)
    with tracereel.record(tmp_path / "run.jsonl"):
        assert torch.equal(speak(tracereel.load(tmp_path, gpu=smallest(tmp_path))), expected)


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    text = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    text |= {"num_key_value_heads": 2, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    thinker = {
        "audio_config": {"d_model": 40, "encoder_layers": 1, "encoder_ffn_dim": 32, "output_dim": 32},
        "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32},
        "text_config": text | {"vocab_size": 256},
        "vision_start_token_id": 253,
    }
    marks = {f"tts_text_{mark}_token_id": 1 for mark in ("start", "end", "pad")}
    sound = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "emb_dim": 16, "num_embeds": 8448}
    config = transformers.Qwen2_5OmniConfig(
        thinker_config=thinker,
        talker_config=text | marks | {"embedding_size": 32, "head_dim": 16},
        token2wav_config={"dit_config": sound, "bigvgan_config": {"upsample_initial_channel": 64}},
    )
    folder = save_model(tmp_path_factory.mktemp("omni"), config, transformers.AutoModelForTextToWaveform)
    speaker = {"bos_token": 5, "cond": torch.randn(1, 192), "ref_mel": torch.randn(1, 20, 80)}
    torch.save({"Chelsie": speaker}, folder / "spk_dict.pt")
    return folder


def test_qwen_omni_speaks_in_its_stored_voice_and_has_a_pass_for_each_written_token(omni, tmp_path):
    def speak(model):
        torch.manual_seed(0)
        lengths = {"thinker_max_new_tokens": 4, "talker_max_new_tokens": 3}
        return model.generate(ids(), attention_mask=torch.ones_like(ids()), **lengths)

    expected = speak(reference(omni, transformers.AutoModelForTextToWaveform))
    with tracereel.record(tmp_path / "run.jsonl"):
        torch.testing.assert_close(speak(tracereel.load(omni)), expected, rtol=0, atol=0)
    written = "".join(step.token for step in tracereel.read(tmp_path / "run.jsonl").run().select(Step))
    assert written == find_tokenizer(omni).decode(expected[0][0, -4:])


def test_the_command_points_to_qwen_omnis_thinker(cli, omni):
    thinker = "Qwen2_5OmniThinkerForConditionalGeneration"
    assert_bad_input(cli("offload", omni), thinker)
    assert "bit-identical" in cli("offload", omni, "--auto-class", thinker, "--tokens", 2, "--check").stdout


@pytest.fixture
def with_loader(llama, tmp_path, monkeypatch):
    def write(before="pass", within="nullcontext()", after="pass"):
        method = (
            "    @classmethod\n"
            "    def from_pretrained(cls, path, *args, config=None, **options):\n"
            "        import torch\n"
            "        from torch.utils.flop_counter import FlopCounterMode\n"
            "        from contextlib import nullcontext, suppress\n"
            f"        {before}\n"
            f"        with {within}:\n"
            "            model = super().from_pretrained(path, *args, config=config, **options)\n"
            f"        {after}\n"
            "        return model\n"
        )
        return with_own_code(llama, tmp_path, monkeypatch, method)

    return write


@pytest.mark.parametrize(
    "step",
    [
        {"before": "config.rms_norm_eps = 0.5"},
        {"before": "options |= {'dtype': 'bfloat16', 'use_safetensors': True, 'device_map': None}"},
        {"before": "options.setdefault('dtype', 'bfloat16')"},
        {"before": "config.dtype = 'bfloat16'", "after": "assert isinstance(model, cls) and model.state_dict()"},
        {"before": "cls.forward = lambda self, ids: LlamaForCausalLM.forward(self, ids + 1)"},
        {"before": "options['attn_implementation'] = 'eager'"},
        {"after": "model.float().eval().model.norm.variance_epsilon = 0.5"},
        {"after": "model.to('cpu').cpu().to(model.device, model.dtype).model.norm.variance_epsilon = 0.5"},
        {"after": "model.tie_weights(); model.model.norm.variance_epsilon = 0.5"},
        {"after": "if model.device.type == 'cpu': model.model.norm.variance_epsilon = 0.5"},
        {"after": "if model.lm_head.weight.is_cpu: model.model.norm.variance_epsilon = 0.5"},
        {"after": "if not model.state_dict()['lm_head.weight'].is_meta: model.model.norm.variance_epsilon = 0.5"},
        {"after": "if model.lm_head.weight.type() == 'torch.FloatTensor': model.model.norm.variance_epsilon = 0.5"},
        {"after": "model.model.norm.variance_epsilon = torch.ones(1, device=model.device)"},
        *(
            {"after": f"model.model.norm.variance_epsilon = model.lm_head.weight.{made}"}
            for made in ("new([0.5])", "new_ones(1)", "new_zeros(1) + 1", "new_empty(1).fill_(1)", "new_full([1], 0.5)")
        ),
        {
            "before": "options['dtype'] = 'bfloat16'",
            "after": "norm = model.model.norm; del norm.variance_epsilon; "
            "norm.register_buffer('variance_epsilon', norm.weight.new_tensor([0.3]), persistent=False)",
        },
        {
            "within": "torch.device('cpu')",
            "after": "if model.device.type == 'cpu': model.model.norm.variance_epsilon = 1",
        },
    ],
)
def test_the_steps_of_a_classs_own_loader_are_taken(llama, with_loader, step):
    folder = with_loader(**step)
    found = tracereel.load(folder, trust_remote_code=True)(ids()).logits
    assert not torch.equal(found, reference(llama)(ids()).logits)
    assert torch.equal(found, reference(folder, dtype=None, trust_remote_code=True)(ids()).logits)


def test_the_check_gives_a_classs_own_loader_its_config(cli, with_loader):
    result = cli("offload", with_loader(before="config.rms_norm_eps = 0.5"), "--check", "--trust-remote-code")
    assert "bit-identical" in result.stdout, result.stderr


ON_THE_WEIGHTS = [
    {"after": "model.lm_head.weight.data.mul_(2)"},
    {"after": "torch._foreach_mul_([model.requires_grad_(False).lm_head.weight], 2)"},
    {"after": "model.half()"},
    {"after": "model.lm_head.weight = model.model.embed_tokens.weight"},
    {"after": "model.lm_head.weight.data = model.model.embed_tokens.weight"},
    {"after": "if model.device.type == 'cpu': model.double()"},
    {"after": "model.to('cpu', torch.half)"},
    {"after": "model.copy = model.lm_head.weight.to(device='cpu', copy=True)"},
    {"after": "model.copy = model.lm_head.weight.new_tensor(model.model.norm.weight)"},
    {"after": "model.alias = model.lm_head.weight.new(model.model.norm.weight)"},
    {"after": "model.to('meta')"},
    {"after": "model.tied = len({each.data_ptr() for each in model.parameters()}) == 1"},
    {"after": "model.where = model.lm_head.weight.untyped_storage().device"},
    {"after": "with suppress(Exception): model.lm_head.weight.detach().cpu().numpy()"},
    {"after": "with suppress(Exception): model.model.norm.weight.data = torch.ones(64)"},
    {"after": "with suppress(BaseException): model.lm_head.weight.data.mul_(2)"},
    {"within": "FlopCounterMode(display=False)", "after": "model.lm_head.weight.data.mul_(2)"},
]


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        *((step, "works on the weights") for step in ON_THE_WEIGHTS),
        ({"after": "model = model.model"}, "builds the model in its own way"),
        ({"before": "return cls(config)"}, "builds the model in its own way"),
        ({"before": "with suppress(BaseException): return cls(config)"}, "builds the model in its own way"),
        (
            {"before": "with suppress(BaseException): return super().from_pretrained(path, variant='a')"},
            "passes variant",
        ),
        ({"before": "options['use_safetensors'] = False"}, "passes use_safetensors"),
        ({"before": "options['variant'] = 'fp16'"}, "passes variant"),
        ({"before": "path = 'elsewhere'"}, "reads another checkpoint"),
        ({"before": "raise KeyError('speaker')"}, "fails with KeyError: 'speaker'"),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
def test_a_loader_that_cannot_be_followed_is_refused(with_loader, step, reason):
    with pytest.raises(tracereel.TracereelError, match=f"OwnModel has its own from_pretrained, which {reason}"):
        tracereel.load(with_loader(**step), trust_remote_code=True)


def test_stored_layers_that_the_config_leaves_out_are_named(folder):
    edit_config(folder, num_hidden_layers=3)
    with pytest.warns(UserWarning, match=r"no place for model\.layers\.3\.input_layernorm\.weight, .* and 6 more"):
        tracereel.load(folder)


def test_a_buffer_that_is_now_computed_may_be_stored(folder, recwarn):
    with edited_checkpoint(folder) as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    assert torch.equal(tracereel.load(folder)(ids()).logits, reference(folder)(ids()).logits)
    assert not [each for each in recwarn if "no place" in str(each.message)]


@pytest.mark.parametrize("gpu", ["60%", "100%"])
@pytest.mark.parametrize("from_meta", [False, True])
def test_a_model_built_around_it_draws_no_new_weights(tmp_path, gpu, from_meta):
    config = transformers.GPT2Config(vocab_size=256, n_embd=32, n_layer=4, n_head=2, add_cross_attention=True)
    folder = save_model(tmp_path, config)
    if from_meta:
        with torch.device("meta"):
            skeleton = transformers.GPT2LMHeadModel(config).eval()
        model = tracereel.offload(skeleton, gpu, checkpoint=folder)
    else:
        model = tracereel.load(folder, gpu=gpu)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = transformers.ViTModel(transformers.ViTConfig(**sizes))
    transformers.VisionEncoderDecoderModel(encoder=encoder, decoder=model)
    model.init_weights()
    assert torch.equal(model(ids()).logits, reference(folder)(ids()).logits)
