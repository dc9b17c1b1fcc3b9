"""4-bit PiSSA in TRL: SFT, then preference training, then a verified merge: python examples/continue_in_trl.py [MODEL]

MODEL may also be a run of `adaptgrit train`, if `bits`, `init` and `lora_r` below are left out.
"""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import adaptgrit

QUESTIONS = {"When do you open?": "At eight, every day.", "Do you deliver?": "Yes, within five miles."}
CHATS = [
    {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}
    for question, answer in QUESTIONS.items()
]
PREFERENCES = [
    {"prompt": chat["prompt"], "chosen": chat["completion"], "rejected": [{"role": "assistant", "content": "No idea."}]}
    for chat in CHATS
]


def main(model: str, folder: Path) -> adaptgrit.MergeResult:
    options = {"output_dir": str(folder / "trl"), "max_steps": 3, "learning_rate": 2e-4, "save_strategy": "no"}
    options |= {"use_cpu": not torch.cuda.is_available(), "bf16": torch.cuda.is_available()}

    peft_model = adaptgrit.load_peft_model(model, bits=4, init="pissa", lora_r=8)
    SFTTrainer(peft_model, SFTConfig(**options), train_dataset=Dataset.from_list(CHATS)).train()
    DPOTrainer(peft_model, args=DPOConfig(**options), train_dataset=Dataset.from_list(PREFERENCES)).train()

    merged = adaptgrit.merge(peft_model, folder / "trl-merged")
    print(merged.verdict)
    return merged


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct", Path("build/examples"))
