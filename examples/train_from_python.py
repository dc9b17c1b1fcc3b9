"""Train on a DataFrame, with a `TrainConfig` and PEFT's `LoraConfig`: python examples/train_from_python.py [MODEL]"""

import sys
from pathlib import Path

import pandas as pd
from peft import LoraConfig

import adaptgrit

ROWS = pd.DataFrame(
    {
        "prompt": ["When do you open?", "Do you deliver?", "Can I pay by card?", "Is there parking?"],
        "completion": ["At eight, every day.", "Yes, within five miles.", "Yes, any card.", "Yes, behind the shop."],
    }
)


def main(model: str, folder: Path) -> adaptgrit.MergeResult:
    config = adaptgrit.TrainConfig(model=model, train_data=ROWS, output_dir=folder / "dataframe", bits=4, max_steps=4)
    lora = LoraConfig(r=8, lora_alpha=8, target_modules="all-linear", init_lora_weights="pissa")
    run = adaptgrit.train(config=config, peft_config=lora)
    merged = adaptgrit.merge(run, folder / "dataframe-merged")
    print(merged.verdict)
    return merged


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct", Path("build/examples"))
