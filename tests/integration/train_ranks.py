"""One rank of a small DDP run. Usage: train_ranks.py FOLDER RANK SEED STEP_TO_DIE_AT"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import stoker

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
seed, last = None if sys.argv[3] == "None" else int(sys.argv[3]), int(sys.argv[4])


class Augmented(stoker.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.arange(4.0) * index / 50 + torch.randn(4), torch.tensor([index % 2.0])


dist.init_process_group("gloo", f"file://{folder}/store{last}", rank=rank, world_size=2)
torch.set_num_threads(1)
torch.manual_seed(rank)
layers = torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
sampler = stoker.DistributedSampler(Augmented())
loader = stoker.DataLoader(Augmented(), 4, sampler=sampler, num_workers=2, seed=seed)
parts, first, step = {"model": model, "optimiser": optimiser, "loader": loader}, 0, 0

if (checkpoint := folder / f"checkpoint{rank}").exists():
    saved = torch.load(checkpoint, weights_only=True)
    first, step = saved["epoch"], saved["step"]
    if seed is not None:
        torch.set_rng_state(saved["dropout"])
        saved["loader"] = torch.load(folder / "checkpoint0", weights_only=True)["loader"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])

for epoch in range(first, 3):
    loader.set_epoch(epoch)
    for inputs, targets in loader:
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimiser.step()
        if (step := step + 1) == last - 2:
            saved = {name: part.state_dict() for name, part in parts.items()}
            saved |= {"epoch": epoch, "step": step, "dropout": torch.get_rng_state()}
            torch.save(saved, checkpoint)
        if step == last:
            os.kill(os.getpid(), signal.SIGKILL)

torch.save([step, model.state_dict()], folder / f"weights{rank}")
dist.destroy_process_group()
