"""Usage: with_transformers.py FOLDER, also under torchrun. Kill it, and run it again to go on."""

import sys

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from stoker import Dataset
from stoker.integrations.transformers import Trainer


class Masked(Dataset):
    """Hides other tokens of a sentence each time that it is read."""

    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        tokens, hidden = (index + torch.arange(12)) % 30 + 2, torch.randperm(12) < 3
        return {"input_ids": tokens.masked_fill(hidden, 1), "labels": tokens.where(hidden, -100)}


if __name__ == "__main__":
    transformers.set_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1}
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes))
    arguments = transformers.TrainingArguments(
        sys.argv[1], save_steps=5, dataloader_num_workers=2, use_cpu=not torch.cuda.is_available()
    )
    trainer = Trainer(model, arguments, train_dataset=Masked(), loader_options={"skip_errors": 3})
    trainer.train(resume_from_checkpoint=get_last_checkpoint(sys.argv[1]))
    print(f"the weights add up to {sum(weights.sum() for weights in model.parameters()):.9f}")
