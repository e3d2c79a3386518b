"""`patch`, against the same tiny random model unpatched."""

import copy
import pickle

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.testing import assert_close
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import opgen as og
from opgen.transformers import layers, patch

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "mixtral", "qwen3_moe"]
TOKENS = torch.randint(3, 50, (2, 7), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(7) >= torch.tensor([[0], [3]])
LEFT_PADDED = {"input_ids": TOKENS * MASK, "attention_mask": MASK.long(), "labels": TOKENS.where(MASK, -100)}
SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = "model.layers.1.mlp.experts"
ROUTING = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
SETTINGS = {
    "llama": {"mlp_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 1.5},
    "gemma3_text": {"final_logit_softcapping": 1.5},
    "mixtral": {"num_local_experts": 4, **ROUTING},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, "mlp_only_layers": [0], **ROUTING},
}


@pytest.fixture(autouse=True)
def reference_backend():
    """These tests are about what the ops are given. The ops' kernels have their own."""
    with og.config(backend="reference"):
        yield


def twins(family="llama", **settings):
    """Two equal, tiny, random models in training mode."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | SETTINGS.get(family, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # gains and biases start where a wrong formula gives the same
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model, copy.deepcopy(model)


def step(model, batch=LEFT_PADDED):
    """The output, and one vector of the loss and every gradient."""
    model.zero_grad()
    output = model(**batch)
    output.loss.backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    gradients = [gradient.full_tensor() if isinstance(gradient, DTensor) else gradient for gradient in gradients]
    return output, [output.loss.detach(), *gradients]


def assert_same_step(model, original, batch=LEFT_PADDED, *, fused=True):
    """Each tensor agrees to 2e-5 of its largest element: the original's own arithmetic is in float32."""
    (output, found), (_, expected) = step(model, batch), step(original, batch)
    for got, want in zip(found, expected, strict=True):
        assert_close(got, want, rtol=0, atol=2e-5 * float(want.abs().max()))
    assert (output.logits is None) == fused


@pytest.fixture
def ops_called(monkeypatch):
    names = []

    def spy(name, op):
        return lambda *args, **kwargs: names.append(name) or op(*args, **kwargs)

    for name in ("rms_norm", "glu", "route", "packed_moe"):
        monkeypatch.setattr(layers, name, spy(name, getattr(layers, name)))
    return names


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_and_generates_the_same(family, ops_called):
    model, original = twins(family)
    report = patch(model)
    assert_same_step(model, original)
    in_float32 = [op for op in report.replaced.values() if op != "packed_moe"]
    assert sorted([*ops_called, "linear_cross_entropy"]) == sorted(in_float32)
    replaceable = ("RMSNorm", "MLP", "Router", "Experts", "ForCausalLM")
    assert list(report.replaced) == [
        name for name, x in model.named_modules() if type(x).__name__.endswith(replaceable)
    ]
    assert list(model.state_dict()) == list(original.state_dict())

    assert_close(model.eval()(**LEFT_PADDED).logits, original.eval()(**LEFT_PADDED).logits, rtol=0, atol=2e-5)
    model.config.output_router_logits = original.config.output_router_logits = False  # transformers' own limit
    options = {"attention_mask": MASK.long(), "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(TOKENS, **options), original.generate(TOKENS, **options))


def test_gemma_3_with_a_vision_tower():
    text = twins("gemma3_text")[0].config  # its soft cap is one that this class does not apply
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 8, "patch_size": 4})
    original = transformers.Gemma3ForConditionalGeneration(config).train()
    original.model.vision_tower.requires_grad_(False), original.model.multi_modal_projector.requires_grad_(False)
    patch(model := copy.deepcopy(original))
    assert_same_step(model, original, LEFT_PADDED | {"token_type_ids": torch.zeros_like(TOKENS)})


@pytest.mark.parametrize(
    "arguments",
    [
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]] * 2), "use_cache": False},
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40), "shift_labels": TOKENS.flip(1)},
        {"ignore_index": int(TOKENS[0, 3])},
        {"logits_to_keep": 3, "shift_labels": TOKENS[:, :3].contiguous()},
        {"logits_to_keep": MASK, "shift_labels": TOKENS[MASK]},
    ],
    ids=lambda arguments: "-".join(arguments),
)
def test_the_arguments_of_the_loss(arguments):
    model, original = twins()
    patch(model)
    assert_same_step(model, original, {"input_ids": TOKENS, "labels": TOKENS, **arguments})


def test_when_there_are_logits():
    model, original = twins()
    patch(model)
    assert model(TOKENS, None, None, None, None, TOKENS).logits is None and model(TOKENS).logits is not None
    assert_close(*(each(TOKENS, labels=TOKENS, return_dict=False)[:2] for each in (model, original)))
    assert patch(model, fused_loss=False).left[""] == "fused_loss=False"
    assert_same_step(model, original, fused=False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model, original = twins("qwen3")
    patch(model)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(model, original)


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "bfloat16"])
def test_half_precision_is_no_further_from_float32_than_the_originals(family, autocast):
    model, original = (twin.bfloat16().float() for twin in twins(family))
    batches = [dict.fromkeys(["input_ids", "labels"], tokens) for tokens in torch.randint(50, (8, 2, 7))]

    def results(twin):
        return torch.cat([x.flatten() for batch in batches for x in step(twin, batch)[1]])

    exact, errors, dtypes = results(original), [], []
    patch(model)
    for twin in (model, original):
        dtypes.append(seen := [])
        for module in twin.model.modules():
            if not isinstance(module, tuple(layers._ACTIVATIONS)):
                module.register_forward_hook(lambda *call, seen=seen: seen.append(getattr(call[2], "dtype", None)))
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            errors.append((results(twin if autocast else twin.bfloat16()) - exact).norm())
            seen.append(twin(**LEFT_PADDED).loss.dtype)
    assert dtypes[0] == dtypes[1] and errors[0] < 1.25 * errors[1]


def test_it_compiles_into_one_graph():
    torch.compiler.reset()
    model, original = twins("gemma2", num_hidden_layers=1)
    patch(model)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same_step(compiled, original)
    model.lm_head = torch.nn.Sequential(model.lm_head)
    assert_same_step(compiled, original, fused=False)


@pytest.fixture
def mesh(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("own_group", [[], ["lm_head"], ["model.norm", "lm_head"]], ids=str)
def test_fsdp2(patch_first, own_group, mesh):
    model, original = twins("mixtral")
    report = patch(model) if patch_first else None
    groups = [[layer] for layer in model.model.layers] + [[*map(model.get_submodule, own_group)], [model]]
    for group in filter(None, groups):
        fully_shard(group if len(group) > 1 else group[0], mesh=mesh)
    report = report or patch(model)
    assert_same_step(model, original)
    report.undo()
    assert_same_step(model, original, fused=False)


@pytest.mark.parametrize("patch_first", [True, False])
def test_weights_that_accelerate_offloads(patch_first, ops_called):
    model, original = twins()
    report = patch(model) if patch_first else None
    accelerate.cpu_offload(model, execution_device="cpu")
    report = report or patch(model)
    output = model(**LEFT_PADDED)
    assert model.lm_head.weight.is_meta and output.logits is None and len(ops_called) == 7
    assert_close(output.loss, original(**LEFT_PADDED).loss)
    report.undo()
    assert torch.equal(model(**LEFT_PADDED).logits, original(**LEFT_PADDED).logits)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("targets", [["lm_head", "gate_proj"], ["up_proj", "down_proj"]], ids=str)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_low_rank_adapters(patch_first, targets):
    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))

    model, original = twins()
    if patch_first:
        patch(model)
    model = adapted(model)
    if not patch_first:
        left = str(patch(model)).partition("Left")[2]
        assert all(target in left for target in targets)
    assert_same_step(model, adapted(original), fused="lm_head" not in targets)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("name", ["lm_head", "model.layers.0.mlp.act_fn", "model.layers.0.mlp.up_proj", "model.norm"])
def test_a_users_hook_runs(patch_first, name):
    model, original = twins()
    if patch_first:
        patch(model)
    for twin in (model, original):
        twin.get_submodule(name).register_forward_hook(lambda module, args, y: y * torch.arange(y.shape[-1]).cos())
    if not patch_first:
        assert ("hook" in str(patch(model))) == name.endswith(("lm_head", "act_fn"))
    assert_same_step(model, original, fused=name != "lm_head")


class Doubled(llama.LlamaRMSNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class Quantised(torch.Tensor):
    """Stands for a weight that only `linear` knows how to read."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            return result / 4 if function is torch.nn.functional.linear else result


def quantise(model):
    weight = model.lm_head.weight.detach()
    del model.lm_head.weight
    model.lm_head.weight = weight.as_subclass(Quantised)


@pytest.mark.parametrize(
    "change, name, reason",
    [
        (lambda model: setattr(model.model, "norm", Doubled(16)), "model.norm", "subclass"),
        (lambda model: setattr(model.model.norm, "forward", model.model.norm.weight.mul), "model.norm", "its forward"),
        (lambda model: setattr(model.model.layers[1].mlp, "act_fn", torch.nn.Tanh()), "model.layers.1.mlp", "Tanh"),
        (lambda model: setattr(model, "loss_function", lambda logits, **_: logits.var()), "", "loss_function"),
        (quantise, "", "quantised"),
    ],
)
def test_other_math_is_left_and_reported(change, name, reason):
    model, original = twins()
    change(model), change(original)
    report = patch(model)
    assert reason in report.left[name] and name not in report.replaced
    assert_same_step(model, original, fused=bool(name))


def test_a_class_that_another_library_has_patched_is_left(monkeypatch):
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, x: x)
    assert "glu" not in patch(twins()[0]).replaced.values()


def test_another_family_and_what_is_no_model():
    report = patch(twins("granite")[0])  # Llama's modules by name, and scaled logits
    assert not report.replaced and "GraniteForCausalLM is not of a family" in str(report)
    with pytest.raises(og.ArgumentError, match="takes a model"):
        patch("meta-llama/Meta-Llama-3-8B")


def test_the_report_and_undo(ops_called):
    model, original = twins("mixtral")
    attributes = [set(vars(module)) for module in model.modules()]
    report = patch(model)
    for line in ("the model: linear_cross_entropy", "model.layers.*.mlp.gate (2): route", "self_attn (2): RoPE"):
        assert line in str(report)
    report.undo()
    assert attributes == [set(vars(module)) for module in model.modules()]
    assert torch.equal(model(**LEFT_PADDED).logits, original(**LEFT_PADDED).logits) and not ops_called


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_parameters(twin_of):
    model, original = twins()
    patch(model)
    twin = twin_of(model)
    model.requires_grad_(False).to("meta")
    assert_same_step(twin, original)


def test_a_head_that_is_resized_later():
    model, original = twins()
    patch(model)
    for twin in (model, original):
        torch.manual_seed(0)
        twin.resize_token_embeddings(56, mean_resizing=False)
    assert_same_step(model, original)


def test_trainer_and_save_pretrained(tmp_path):
    model, original = twins()
    patch(model)
    rows = [{name: rows[number % 2] for name, rows in LEFT_PADDED.items()} | {"unused": "text"} for number in range(6)]
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "num_train_epochs": 1}
    settings |= {"optim": "sgd", "learning_rate": 0.5, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    results = []
    for twin in (model, original):
        trainer = transformers.Trainer(twin, transformers.TrainingArguments(tmp_path, **settings), train_dataset=rows)
        results.append([trainer.train().training_loss, trainer.evaluate(rows)["eval_loss"]])
    assert results[0] == pytest.approx(results[1], rel=1e-5)
    model.save_pretrained(tmp_path / "saved")
    assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").state_dict(), original.state_dict()
    )


def test_the_kernels():
    model, original = twins("qwen3_moe")
    patch(model)
    with og.config(backend="sim"):
        assert_same_step(model, original)


def assert_near(found, expected, tolerance=2**-5):
    for got, want in zip(found, expected, strict=True):
        assert (got.double() - want.double()).norm() <= tolerance * want.double().norm()


def routed(experts, dtype, ids, autocast=False):
    """The output and every gradient, for given ids: rounding would change a router's."""
    generator = torch.Generator().manual_seed(0)
    x, weights, dy = (torch.randn(len(ids), n, generator=generator).bfloat16().to(dtype) for n in (16, 2, 16))
    leaves = [x.requires_grad_(), weights.requires_grad_(), *experts.to(dtype).parameters()]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = experts(x, ids, weights)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


@pytest.mark.parametrize(
    "family, dtype, autocast",
    [("mixtral", torch.bfloat16, False), ("qwen3_moe", torch.float32, True)],
)
def test_the_experts_kernels_are_as_near_to_float64_as_transformers_loop(family, dtype, autocast, ops_called):
    model, original = (twin.bfloat16().get_submodule(EXPERTS) for twin in twins(family, experts_implementation="eager"))
    assert patch(model).replaced == {"": "packed_moe"}
    ids = torch.randint(5, (150, 2))  # 4 stands for an expert that is elsewhere
    exact, theirs = routed(copy.deepcopy(original), torch.float64, ids), routed(original, dtype, ids, autocast)
    with og.config(backend="sim"):
        ours = routed(model, dtype, ids, autocast)
    assert ops_called == ["packed_moe"]
    for got, peer, want in zip(ours, theirs, exact, strict=True):
        assert got.dtype == peer.dtype and (got - want).norm() <= 1.25 * (peer - want).norm()


def every_expert_for_every_token(family):
    """So that no rounding changes the routing."""
    return twins(family, num_experts_per_tok=4, initializer_range=0.1, output_router_logits=False)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "bfloat16"])
def test_loss_and_gradients_through_the_experts(family, autocast, ops_called):
    model, original = (twin.bfloat16().float() for twin in every_expert_for_every_token(family))
    report = patch(model)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        found = step(model if autocast else model.bfloat16())[1]
    assert_near(found, step(original)[1])
    assert ops_called.count("packed_moe") == list(report.replaced.values()).count("packed_moe") > 0
    assert list(model.state_dict()) == list(original.state_dict())


def test_experts_under_fsdp2_and_the_compiler(mesh, ops_called):
    model, original = (twin.bfloat16() for twin in every_expert_for_every_token("mixtral"))
    patch(model)
    expected = step(original.float())[1]
    torch.compiler.reset()
    assert_near(step(torch.compile(model, backend="aot_eager", fullgraph=True))[1], expected)
    for module in (model.get_submodule(EXPERTS), *model.model.layers, model):
        fully_shard(module, mesh=mesh)
    ops_called.clear()
    assert_near(step(model)[1], expected)
    assert ops_called.count("packed_moe") == 2


@pytest.mark.parametrize("patch_first", [True, False])
def test_an_adapter_on_the_stacks(patch_first, ops_called):
    def adapted(model):
        torch.manual_seed(1)
        stacks = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=stacks, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model, original = (twin.bfloat16().float() for twin in every_expert_for_every_token("mixtral"))
    if patch_first:
        patch(model)
    model = adapted(model)
    if not patch_first:
        patch(model)
    with torch.autocast("cpu", torch.bfloat16):
        found = step(model)[1]
    assert_near(found, step(adapted(original))[1])
    assert ops_called.count("packed_moe") == 2


def quantise_stack(experts):
    stack = experts.down_proj.detach()
    del experts.down_proj
    experts.down_proj = stack.as_subclass(Quantised)


def narrow(experts):
    experts.gate_up_proj.data = experts.gate_up_proj.data[:, :24].clone()
    experts.down_proj.data = experts.down_proj.data[:, :, :12].clone()


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda experts: experts.act_fn.register_forward_hook(lambda module, args, y: 2 * y), "hook"),
        (lambda experts: setattr(experts, "act_fn", torch.nn.Tanh()), "Tanh"),
        (lambda experts: setattr(experts, "_apply_gate", lambda both: both[:, ::2]), "gate"),
        (lambda experts: setattr(experts, "_is_expert_parallel", True), "devices"),
        (quantise_stack, "quantised"),
        (narrow, "multiples of 8"),
    ],
)
def test_other_experts_run_their_own_forward(change, reason, patch_first):
    model, original = (
        twin.bfloat16().get_submodule(EXPERTS) for twin in twins("mixtral", experts_implementation="batched_mm")
    )
    if patch_first:
        patch(model)
    change(model), change(original)
    if not patch_first:
        assert reason in patch(model).left[""]
    ids = torch.randint(4, (9, 2))
    assert all(map(torch.equal, *(routed(twin, torch.bfloat16, ids) for twin in (model, original))))


def test_a_subclass_of_the_experts_and_a_chosen_implementation_are_left():
    config = twins("mixtral")[0].config
    assert "subclass" in patch(type("Other", (MixtralExperts,), {})(config)).left[""]
    config._experts_implementation = "sonicmoe"
    assert "sonicmoe" in patch(MixtralExperts(config)).left[""]
