"""The objective computed plainly: stock transformers and PEFT, one text at a time, with full logits and no cache."""

import atexit
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import ParamWrapper
from transformers import AutoConfig, AutoTokenizer

from adaptgrit.config.files import resolve_train_config
from adaptgrit.model.build import ModelSpec
from adaptgrit.system.devices import backend_of, pick_device
from adaptgrit.training.set_up import set_up_trainer
from tests.support import tiny

# Tests step a run after `start_run` has returned, so the device's settings must outlast the call.
_DEVICE_SETTINGS = ExitStack()
atexit.register(_DEVICE_SETTINGS.close)


def cases(values, keep):
    """Parameters of which only `keep` run in `make test`."""
    return [value if value in keep else pytest.param(value, marks=pytest.mark.slow) for value in values]


class StartedRun:
    """A trainer that is ready for its next step, with the parts that tests look into."""

    def __init__(self, trainer):
        self.trainer, self.config, self.schedule, self.module = (
            trainer,
            trainer.config,
            trainer.schedule,
            trainer.module,
        )
        self.base, self.data = trainer.validator.sampler.base, trainer.validator.sampler.data
        self.model, self.adapters, self.world = self.module.model, self.module.adapters, self.module.world
        self.optimizer, self.memory, self.scaler = self.module.optimizer, self.module.memory, self.module.scaler
        self.folder, self.objectives, live = trainer.saver.folder, self.module.objectives, trainer.saver.live
        self.manifest, self.pissa_init, self.reference_outputs = live.manifest, live.pissa_init, live.reference_outputs
        self.spec = ModelSpec.of_run(self.config, self.base, self.adapters.specs, self.manifest.sink_token)

    def train(self):
        return self.trainer.train()


def start_run(world=None, **flags):
    """The device is set up as `train` sets it up, until the next `start_run` or `restore_device`.

    Retention is off unless a test asks for it, since the references compute the user's own objectives.
    """
    if "resume" not in flags:
        flags = {"retention_weight": 0} | flags
    restore_device()
    device = pick_device()
    _DEVICE_SETTINGS.enter_context(backend_of(device).training(device))
    return StartedRun(set_up_trainer(resolve_train_config(None, flags), world))


def restore_device():
    _DEVICE_SETTINGS.close()


def compute_gradients(run, batch):
    """Returns loss_emb and loss_gen, with None for the one that the run lacks."""
    losses = {name: loss.item() for name, loss in run.module.compute_gradients(batch).items()}
    return losses.get("contrastive"), losses.get("sft")


def disturb_adapters(run):
    """With B = 0 half of the gradients would be 0, and so agree by default."""
    generator = torch.Generator().manual_seed(1)
    for parameter in run.adapters.parameters:
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter.device)


def gradients_of(run):
    return torch.cat([parameter.grad.flatten() for parameter in run.adapters.parameters]).cpu()


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def load_stock(folder, **options):
    """Eager attention applies every mask and cap literally."""
    kind = tiny.publishers_class(AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **options)


class PlainObjective:
    def __init__(self, lm, folder):
        self.lm, self.tokenizer = lm, AutoTokenizer.from_pretrained(folder)

    def embed(self, text, causal=False, pooling="mean", instruction=""):
        prefix = instruction + "\n" if instruction else ""
        ids = self.tokenizer(prefix + text)["input_ids"] + [self.tokenizer.eos_token_id] * (pooling == "lasttoken")
        skipped = len(self.tokenizer(prefix)["input_ids"]) if prefix else 0
        self.lm.config.get_text_config().is_causal = causal
        states = self.lm.base_model(torch.tensor([ids]), use_cache=False).last_hidden_state[0, skipped:]
        self.lm.config.get_text_config().is_causal = True
        weights = torch.arange(skipped + 1.0, len(ids) + 1)
        pooled = {
            "mean": states.mean(0),
            "weightedmean": weights @ states / weights.sum(),
            "lasttoken": states[-1],
            "cls": states[0],
        }
        return F.normalize(pooled[pooling], dim=0)

    def loss_emb(self, rows, query_instruction="", passage_instruction="", temperature=0.05, **options):
        passages = list(dict.fromkeys(text for row in rows for text in row["pos"] + row.get("neg", [])))
        candidates = torch.stack([self.embed(text, instruction=passage_instruction, **options) for text in passages])
        losses = []
        for row in rows:
            others = {other["pos"][0] for other in rows if other["query"] == row["query"]} - {row["pos"][0]}
            scores = candidates @ self.embed(row["query"], instruction=query_instruction, **options) / temperature
            allowed = [index for index, text in enumerate(passages) if text not in others]
            losses.append(scores[allowed].logsumexp(0) - scores[passages.index(row["pos"][0])])
        return torch.stack(losses).mean()

    def loss_gen(self, rows):
        marked = tiny.CHATML.replace(
            "{{ message['content'] }}<|im_end|>",
            "{% if message['role'] == 'assistant' %}{% generation %}{{ message['content'] }}<|im_end|>"
            "{% endgeneration %}{% else %}{{ message['content'] }}<|im_end|>{% endif %}{{ '' }}",
        )
        total = num_supervised = 0
        for row in rows:
            encoded = self.tokenizer.apply_chat_template(
                row["messages"], chat_template=marked, return_assistant_tokens_mask=True, return_tensors="pt"
            )
            ids, mask = encoded["input_ids"], encoded["assistant_masks"].bool()
            total += self.lm(ids, labels=ids.masked_fill(~mask, -100), use_cache=False).loss * mask.sum()
            num_supervised += mask.sum()
        return total / num_supervised


class PlainModel(PlainObjective):
    """Stock PEFT on `base`, holding the same adapter values as `run`."""

    def __init__(self, base, folder, run):
        specs = run.adapters.specs
        lora = LoraConfig(
            rank_pattern={name: spec.rank for name, spec in specs.items()},
            alpha_pattern={name: spec.rank * run.config.adapter.scale for name, spec in specs.items()},
            target_modules=list(run.adapters.layers),
            target_parameters=[name for name, spec in specs.items() if spec.kind == "experts"] or None,
            fan_in_fan_out=base.config.model_type == "gpt2" and run.config.base.bits == 16,
        )
        super().__init__(get_peft_model(base, lora).eval().base_model.model, folder)
        stacks = {
            f"{name.replace('.base_layer', '')}.{module.parameter_name}": module
            for name, module in self.lm.named_modules()
            if isinstance(module, ParamWrapper)
        }
        # Each of PEFT's matrices, with the function that gives a tensor of its shape the layout of ours.
        self.parameters = {}
        for name, factors in run.adapters.factors.items():
            layer = stacks.get(name) or self.lm.get_submodule(name)
            layer.get_base_layer().support_avx512bf16_for_cpu = False
            a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            # PEFT has the experts first in A, and last in B.
            shape = (len(b), specs[name].rank, -1)
            self.parameters[a] = lambda tensor: tensor
            self.parameters[b] = lambda tensor, shape=shape: tensor.view(shape).permute(2, 0, 1)
            a.data.copy_(factors.a.data.view_as(a))
            self.parameters[b](b.data).copy_(factors.b.data)

    def gradients(self, loss):
        found = torch.autograd.grad(loss, list(self.parameters), materialize_grads=True)
        return torch.cat(
            [arrange(each).flatten() for arrange, each in zip(self.parameters.values(), found, strict=True)]
        )
