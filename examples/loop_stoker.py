"""loop_plain.py with stoker: it logs, resumes exactly, and runs on any number of processes.

python loop_stoker.py
torchrun --standalone --nproc-per-node 2 loop_stoker.py
"""

import torch
from spirals import Spirals, make_model
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import stoker

EPOCHS, BATCHES_PER_STEP = 8, 2


def main(run: stoker.Run) -> None:
    device = run.device
    model = run.wrap(make_model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
    training = run.shard(DataLoader(Spirals(1000, jitter=0.02), batch_size=32, shuffle=True))
    validation = run.shard(DataLoader(Spirals(301), batch_size=64))
    run.track(model=model, optimizer=optimizer)

    for step in run.steps(training, epochs=EPOCHS, batches_per_step=BATCHES_PER_STEP):
        for points, labels in step:
            loss = cross_entropy(model(points.to(device)), labels.to(device))
            run.backward(loss, count=len(labels))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        right = [run.gather(model(x.to(device)).argmax(1).cpu() == y) for x, y in validation]
    run.print(f"accuracy {torch.cat(right).float().mean():.1%}")


if __name__ == "__main__":
    with stoker.Run("runs/spirals", seed=7, checkpoint_every=50) as run:
        main(run)
