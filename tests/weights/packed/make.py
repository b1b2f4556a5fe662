"""Writes the folders beside this file: tiny random models, quantized and packed by each format's own tool.

Each has an expected.json, with a digest of every matrix as that tool dequantizes it, and the logits that transformers
gives with those matrices. The tools need no GPU for this, and few of their dependencies:

    pip install --no-deps --target TOOLS auto-gptq==0.7.1 autoawq==0.2.9 gptqmodel==7.7.0 compressed-tensors==0.21.0 \
        device-smi frozendict logbar loguru pypcre threadpoolctl tokenicer
    PYTHONPATH=TOOLS python -m tests.weights.packed.make [NAME ...]

compressed-tensors no longer reorders columns, so ct-reordered needs its version 0.10.2, and is made only by name.
"""

import importlib.util
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.oracle import reference, reference_logits
from tests.weights.packed.samples import FOLDER, IDS, digest

ENDS = tiny.ENDS | {"vocab_size": 32, "tie_word_embeddings": False}
LLAMA = ENDS | {"model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 64}
TWO = {"num_hidden_layers": 2}
ODD = LLAMA | {"hidden_size": 72, "intermediate_size": 75, "num_attention_heads": 6, "head_dim": 10}
NEOX = ENDS | {"model_type": "gpt_neox", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
NEOX |= {"num_attention_heads": 4}
BLOOM = ENDS | {"model_type": "bloom", "hidden_size": 32, "n_layer": 1, "n_head": 4, "tie_word_embeddings": True}
GPT2 = ENDS | {"model_type": "gpt2", "n_embd": 64, "n_layer": 1, "n_head": 4, "n_positions": 16, "n_inner": 96}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 3, "intermediate_size": 64}
QWEN_MOE = LLAMA | TWO | {"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2}
QWEN_MOE |= {"moe_intermediate_size": 32}


def skip_init(*packages):
    """Their __init__ files import all that a whole run on a GPU needs."""
    for name in packages:
        if name not in sys.modules:
            module = ModuleType(name)
            module.__path__, module.DEBUG_ON = importlib.util.find_spec(name).submodule_search_locations, False
            sys.modules[name] = module


def linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight.clone()
    return layer


def run_gptq(weight, settings):
    """AutoGPTQ's algorithm, on random inputs of uneven sizes."""
    skip_init("auto_gptq")
    from auto_gptq.quantization import GPTQ

    torch.cuda.synchronize = lambda: None
    layer, columns = linear(weight), weight.shape[1]
    gptq = GPTQ(layer)
    gptq.quantizer.configure(settings["bits"], perchannel=True, sym=settings["sym"], mse=False)
    gptq.add_batch(torch.randn(512, columns) * (0.5 + torch.rand(columns)), None)
    order = {"actorder": settings["desc_act"], "static_groups": settings.get("static_groups", False)}
    return layer.half(), *gptq.fasterquant(group_size=settings["group_size"], **order)


def autogptq(weights, **settings):
    skip_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    stored, values = {}, {}
    for name, weight in weights.items():
        packed = QuantLinear(settings["bits"], settings["group_size"], *weight.shape[::-1], bias=True)
        packed.pack(*run_gptq(weight, settings))
        stored |= {f"{name}.{part}": tensor.clone() for part, tensor in packed.state_dict().items()}
        values[name] = packed.float()(torch.eye(weight.shape[1])).T
    return stored, values, {"quant_method": "gptq", **settings}


def gptqmodel(weights, **settings):
    skip_init("gptqmodel", "gptqmodel.models", "gptqmodel.nn_modules")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import dynamic_get
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    stored, values = {}, {}
    for name, weight in weights.items():
        if (changes := dynamic_get(settings.get("dynamic"), name)) is False:
            continue
        own, weight = settings | (changes or {}), weight.clone()
        weight[3::13] = weight[3::13].abs() / 4  # their zero point is 0, which the first version must wrap
        packed = TorchLinear(own["bits"], own["group_size"], own["sym"], own["desc_act"], *weight.shape[::-1])
        packed.pack_original(*run_gptq(weight, own))
        packed.optimized = True
        packed.post_init()
        packed.scales = packed.scales.float()
        values[name] = packed.dequantize_weight().T.clone()
        packed.scales = packed.scales.half()
        if settings["checkpoint_format"] == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, SimpleNamespace(bits=own["bits"], pack_dtype=torch.int32))
        stored |= {f"{name}.{part}": getattr(packed, part) for part in ("qweight", "qzeros", "scales", "g_idx")}
    return stored, values, {"quant_method": "gptq", "pack_dtype": "int32", **settings}


def autoawq(weights, group):
    skip_init("awq")
    sys.modules["awq.utils.calib_data"] = SimpleNamespace(get_calib_dataset=None)
    from awq.models._config import AwqConfig
    from awq.modules.act import ScaledActivation
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    stored, values, quantizer = {}, {}, SimpleNamespace(group_size=group, zero_point=True, w_bit=4)
    for name, weight in weights.items():
        divisors = torch.ones(weight.shape[1])
        if name.endswith("dense_4h_to_h"):
            divisors = ScaledActivation(torch.nn.Identity(), (0.5 + torch.rand(weight.shape[1])).half()).scales.data
            activation = "act" if name.startswith("gpt_neox") else "gelu_impl"
            stored[name.replace("dense_4h_to_h", f"{activation}.scales")] = divisors
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantizer, (weight * divisors).half())
        packed = WQLinear_GEMM.from_linear(linear(rounded), 4, group, False, scales.T.contiguous(), zeros.T)
        stored |= {f"{name}.{part}": tensor for part, tensor in packed.state_dict().items()}
        values[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T / divisors
    return stored, values, AwqConfig(q_group_size=group).to_transformers_dict()


def transformers_fp8(weights, **settings):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer, stored, values = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings)), {}, {}
    for name, weight in weights.items():
        stored |= (own := Fp8Quantize(quantizer).convert({f"{name}.weight": weight}))
        values[name] = Fp8Dequantize(quantizer)._dequantize_one(*own.values(), torch.float32)
    return stored, values, quantizer.quantization_config.to_dict()


def compressed(weights, groups, ignore=()):
    """Each scale comes from its group's range, as llm-compressor's simplest observer has it."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    model, values = torch.nn.Module(), {}
    for name, weight in weights.items():
        parent = model
        for step in name.split(".")[:-1]:
            parent.add_module(step, parent := getattr(parent, step, torch.nn.Module()))
        parent.add_module(name.rpartition(".")[2], linear(weight.bfloat16()))
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=named, ignore=list(ignore)))
    for name, layer in model.named_modules():
        if not (scheme := getattr(layer, "quantization_scheme", None)):
            continue
        args, weight, order = scheme.weights, layer.weight.data, {}
        block = args.block_structure or (len(weight) if args.strategy == "tensor" else 1, args.group_size or 1 << 20)
        if hasattr(layer, "weight_g_idx"):
            layer.weight_g_idx.data = order["g_idx"] = (torch.randperm(weight.shape[1]) // args.group_size).int()
        tiles = [
            rows.split(block[1], 1) for rows in weight[:, order["g_idx"].argsort() if order else ...].split(block[0])
        ]
        ends = [torch.tensor([[end(tile) for tile in row] for row in tiles]) for end in (torch.min, torch.max)]
        scale, zero = (each.reshape(layer.weight_scale.shape) for each in calculate_qparams(*ends, args))
        layer.weight_scale.data, layer.weight_zero_point.data = scale, zero
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.1)
        codes = quantize(weight, scale, zero, args, dtype=args.pytorch_dtype(), **order)
        values[name] = dequantize(codes, scale.float(), zero, args, **order)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized" if order else None)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text("{}")
        compressor.update_config(folder)
        return model.state_dict(), values, json.loads(path.read_text())["quantization_config"]


def group(*targets, inputs=None, **weights):
    return {"targets": list(targets or ["Linear"]), "weights": weights, "input_activations": inputs}


def gptq(tool, bits, group_size, sym, desc_act=False, **more):
    return partial(tool, bits=bits, group_size=group_size, sym=sym, desc_act=desc_act, **more)


INT8, FP8, INT4 = {"num_bits": 8}, {"num_bits": 8, "type": "float"}, {"num_bits": 4, "group_size": 32}
DYNAMIC = {r"-:.*\.o_proj": {}, r"+:.*\.down_proj": {"bits": 8}, r".*\.up_proj": {"bits": 3, "group_size": 64}}
DYNAMIC |= {r"+:.*\.k_proj": {"group_size": 16}, r".*\.v_proj": {"bits": 2}, "lm_head": {"bits": 8, "sym": True}}
SAMPLES = {
    "gptq-4": (LLAMA | TWO, gptq(autogptq, 4, 64, True)),
    "gptq-reordered": (LLAMA | TWO | {"model_type": "phi3"}, gptq(autogptq, 4, 32, False, True)),
    "gptq-3": (GPT2, gptq(autogptq, 3, 32, False)),
    "gptq-2": (BLOOM, gptq(autogptq, 2, -1, True, True)),
    "gptq-8": (NEOX, gptq(autogptq, 8, 32, True, True, static_groups=True)),
    "gptq-dynamic": (LLAMA, gptq(gptqmodel, 4, 32, False, checkpoint_format="gptq", lm_head=True, dynamic=DYNAMIC)),
    "gptq-v2": (QWEN_MOE, gptq(gptqmodel, 4, 32, False, checkpoint_format="gptq_v2")),
    "awq": (LLAMA | TWO | {"model_type": "qwen2"}, partial(autoawq, group=32)),
    "awq-neox": (NEOX, partial(autoawq, group=32)),
    "awq-bloom": (BLOOM, partial(autoawq, group=32)),
    "fp8-blocks": (LLAMA | {"model_type": "qwen3"}, partial(transformers_fp8, weight_block_size=(32, 16))),
    "fp8-powers": (BLOOM, partial(transformers_fp8, weight_block_size=None, scale_fmt="ue8m0")),
    "ct-4": (MIXTRAL, partial(compressed, groups=[group(**INT4)], ignore=["re:.*gate$"])),
    "ct-packed": (
        ODD,
        partial(
            compressed,
            groups=[
                group(num_bits=4, strategy="channel", symmetric=False),
                group("re:.*(q|k)_proj", **INT8, strategy="channel"),
                group("model.layers.0.self_attn.k_proj", num_bits=3, strategy="channel"),
                group("re:.*v_proj", **INT8, group_size=24, symmetric=False),
                group("re:.*o_proj", num_bits=6, strategy="channel"),
            ],
        ),
    ),
    "ct-int": (
        LLAMA,
        partial(
            compressed,
            groups=[
                group(**INT8, strategy="channel", inputs=INT8 | {"symmetric": False}),
                group("re:.*mlp.*proj", **INT8, strategy="tensor", symmetric=False, inputs=INT8),
                group("re:.*v_proj", **INT8, strategy="block", block_structure=[8, 32], inputs=INT8),
            ],
            ignore=["model.layers.0.self_attn.o_proj"],
        ),
    ),
    "ct-fp8": (
        ODD,
        partial(
            compressed,
            groups=[
                group(**FP8, strategy="channel", inputs=FP8),
                group("re:.*mlp.*proj", **FP8, strategy="tensor", inputs=FP8),
            ],
        ),
    ),
    "ct-fp8-blocks": (
        ODD,
        partial(compressed, groups=[group(**FP8, strategy="block", block_structure=[32, 32], inputs=FP8)]),
    ),
    "ct-reordered": (LLAMA, partial(compressed, groups=[group(**INT4, symmetric=False, actorder="group")])),
}


@torch.no_grad()
def make(name, scratch):
    config, tool = SAMPLES[name]
    torch.manual_seed(0)
    loaded = reference(tiny.write_model(scratch / "written", config, dtype="float16", tokenizer=False))
    fresh = type(loaded)(loaded.config)  # one that was loaded would not save a matrix for each expert
    fresh.load_state_dict(loaded.state_dict())
    fresh.save_pretrained(twin := scratch / "twin")
    plain, turned = load_file(twin / "model.safetensors"), config is GPT2
    weights = {
        key.removesuffix(".weight"): weight.T if turned else weight
        for key, weight in plain.items()
        if weight.ndim == 2 and (".layers." in key or ".h." in key or ("lm_head" in key and "lm_head" in tool.keywords))
        if len(weight) % 32 == 0 or name.startswith("ct")  # the others leave routers alone
    }
    stored, values, settings = tool(weights)
    stored |= {key: tensor.half() for key, tensor in plain.items() if key.removesuffix(".weight") not in values}

    shutil.rmtree(folder := FOLDER / name, ignore_errors=True)
    folder.mkdir()
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, folder / "model.safetensors")
    whole = config | {"dtype": "float16", "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(whole, indent=1) + "\n")
    plain |= {f"{key}.weight": (value.T if turned else value).contiguous() for key, value in values.items()}
    save_file(plain, twin / "model.safetensors", metadata={"format": "pt"})
    digests = {f"{key}.weight": digest(value.numpy()) for key, value in values.items()}
    logits = reference_logits(twin, IDS).astype(float).round(5).tolist()
    (folder / "expected.json").write_text(json.dumps({"digests": digests, "logits": logits}) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or [name for name in SAMPLES if name != "ct-reordered"]:
        with tempfile.TemporaryDirectory() as scratch:
            make(name, Path(scratch))
