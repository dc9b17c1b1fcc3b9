"""The contrastive loss with gradient caching, in a loop of your own: python examples/own_training_loop.py [MODEL]"""

import sys

import torch
from transformers import AutoTokenizer

import adaptgrit

QUERIES = ["When do you open?", "Do you deliver?", "Can I pay by card?", "Is there parking?"]
PASSAGES = ["Our hours are eight to six.", "A van brings orders.", "We take Visa.", "Cars go behind the shop."]


def main(model: str) -> list[float]:
    peft_model, tokenizer = adaptgrit.load_peft_model(model), AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
    decoder = peft_model.get_base_model().base_model

    def embed(texts: list[str]) -> torch.Tensor:
        """Return the state of each text's last token."""
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(peft_model.device)
        states = decoder(**batch, use_cache=False).last_hidden_state
        return states[range(len(texts)), batch["attention_mask"].sum(1) - 1]

    optimizer = torch.optim.AdamW([p for p in peft_model.parameters() if p.requires_grad], lr=1e-3)
    losses = []
    for _ in range(5):
        # All four passages are each query's candidates, and only two texts at a time hold activations.
        loss = adaptgrit.cached_contrastive_loss(embed, [QUERIES[:2], QUERIES[2:]], [PASSAGES[:2], PASSAGES[2:]])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(losses)
    return losses


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
