"""A model on the Hugging Face hub, or in a folder, built on `meta` from its config alone."""

import importlib
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from passes.ir.errors import PlannerError

_TASKS = {
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "MaskedLM": "MASKED_LM",
    "SequenceClassification": "SEQUENCE_CLASSIFICATION",
    "ImageTextToText": "IMAGE_TEXT_TO_TEXT",
}
_USUAL_LENGTH = 2048
_NF4_BLOCK = 64


class NamedModel:
    def __init__(self, arguments: Namespace) -> None:
        self._name, self._rows = arguments.model, arguments.batch or 1
        config = _config(self._name)
        self._task = _task_of(self._name, config)
        text = config.get_text_config()
        text.use_cache = config.use_cache = False
        self.most_tokens: int | None = getattr(text, "max_position_embeddings", None)
        self.length = arguments.length or min(_USUAL_LENGTH, self.most_tokens or _USUAL_LENGTH)
        if self.most_tokens and self.length > self.most_tokens:
            raise PlannerError(
                f"{self._name} takes at most {self.most_tokens} tokens. Lower --length."
            )
        if vars(config).pop("quantization_config", None) and not arguments.quantize:
            raise PlannerError(
                f"{self._name} is stored quantized. Give --quantize nf4, or name the model that "
                "it was made from."
            )
        if arguments.quantize and not arguments.lora:
            raise PlannerError("4-bit weights cannot be trained. Add adapters, as in --lora 16.")
        dtype = (
            getattr(torch, arguments.dtype) if arguments.dtype else config.dtype or torch.float32
        )
        builder = getattr(_library("transformers"), f"AutoModelFor{self._task}")
        with torch.device("meta"):
            try:
                model = builder.from_config(config, dtype=dtype, trust_remote_code=False)
            except Exception as error:
                raise PlannerError(
                    f"{self._name} cannot be built from its config: {error}"
                ) from error
            if arguments.quantize:
                _quantize(model, dtype)
            if arguments.lora:
                peft = _library("peft")
                settings = peft.LoraConfig(
                    r=arguments.lora, target_modules=[*_linear_layers(model)]
                )
                model = peft.get_peft_model(model, settings)
        self.model: nn.Module = model.train()

    def batch(self, length: int) -> dict[str, torch.Tensor]:
        """Several rows are padded, which takes more memory."""
        ids = torch.ones(self._rows, length, dtype=torch.int64)
        labels = ids[:, 0] if self._task == "SequenceClassification" else ids
        batch = {"input_ids": ids, "labels": labels.clone()}
        if self._rows > 1:
            batch["attention_mask"] = torch.ones_like(ids)
            batch["attention_mask"][-1, -1] = 0
        return batch


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise PlannerError(
            f"Planning this model by name needs {name}: pip install {name}."
        ) from error


def _config(name: str) -> Any:
    file = Path(name, "config.json") if Path(name).is_dir() else _download(name)
    if not file.is_file():
        raise PlannerError(f"The folder {name} has no config.json.")
    try:
        return _library("transformers").AutoConfig.from_pretrained(file, trust_remote_code=False)
    except PlannerError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise PlannerError(
                f"{name} needs code of its own, which is never run here. Write a model file that "
                "builds it."
            ) from error
        cause = str(error).partition("\n")[0]
        raise PlannerError(f"The config.json of {name} cannot be used: {cause}") from error


def _download(name: str) -> Path:
    hub, errors = _library("huggingface_hub"), _library("huggingface_hub.errors")
    try:
        return Path(hub.hf_hub_download(name, "config.json"))
    except errors.GatedRepoError as error:
        raise PlannerError(
            f"{name} is gated. Accept its terms on its page and run `hf auth login`, or give a "
            "folder that has its config.json."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise PlannerError(
            f"{name} is no model file, no folder and no model on the hub. Check the spelling. If "
            "it is private, run `hf auth login`."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise PlannerError(
            f"{name} has no config.json. For an adapter, name its base model."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, ConnectionError) as error:
        raise PlannerError(
            f"{name} is no file or folder, and the hub cannot be reached to look it up. Check the "
            "spelling, the network and HF_HUB_OFFLINE, or give a folder that has its config.json."
        ) from error


def _task_of(name: str, config: Any) -> str:
    """That of the class which the config names, or else the first that the model has."""
    known = _library("transformers.models.auto.modeling_auto")
    tables = {task: getattr(known, f"MODEL_FOR_{key}_MAPPING") for task, key in _TASKS.items()}
    classes = {task: table[type(config)] for task, table in tables.items() if type(config) in table}
    if not classes:
        raise PlannerError(
            f"{name} is no text model, so its inputs cannot be guessed. Write a model file that "
            "defines model and sample_input."
        )
    named = [
        task for task, kind in classes.items() if kind.__name__ in (config.architectures or ())
    ]
    return (named or list(classes))[0]


def _linear_layers(model: Any) -> dict[str, Any]:
    """All but the head. Experts that are stacked in one weight are no layers."""
    kinds, head = (
        (nn.Linear, _library("transformers.pytorch_utils").Conv1D),
        model.get_output_embeddings(),
    )
    return {p: m for p, m in model.named_modules() if isinstance(m, kinds) and m is not head}


def _quantize(model: Any, dtype: torch.dtype) -> None:
    """As loading in 4 bits does."""
    bnb = _library("bitsandbytes")
    for path, module in _linear_layers(model).items():
        outputs, inputs = module.weight.shape[:: 1 if isinstance(module, nn.Linear) else -1]
        layer = bnb.nn.Linear4bit(inputs, outputs, module.bias is not None, dtype, False, "nf4")
        scales = torch.empty(-(-inputs * outputs // _NF4_BLOCK))
        state = bnb.functional.QuantState(
            scales, torch.Size([outputs, inputs]), torch.empty(16), _NF4_BLOCK, "nf4", dtype
        )
        packed = torch.empty(-(-inputs * outputs // 2), 1, dtype=torch.uint8)
        layer.weight = bnb.nn.Params4bit(
            packed, False, state, _NF4_BLOCK, False, "nf4", bnb_quantized=True
        )
        layer.bias = module.bias
        model.set_submodule(path, layer)
    model.is_loaded_in_4bit = True
