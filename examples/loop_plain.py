"""A plain PyTorch loop. loop_stoker.py is the same loop with stoker: compare the two with diff."""

import torch
from spirals import Spirals, make_model
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

EPOCHS, BATCHES_PER_STEP = 8, 2


def main() -> None:
    torch.manual_seed(7)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = make_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
    training = DataLoader(Spirals(1000, jitter=0.02), batch_size=32, shuffle=True)
    validation = DataLoader(Spirals(301), batch_size=64)

    for _ in range(EPOCHS):
        for number, (points, labels) in enumerate(training, start=1):
            loss = cross_entropy(model(points.to(device)), labels.to(device))
            (loss / BATCHES_PER_STEP).backward()
            if number % BATCHES_PER_STEP == 0:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        right = [model(x.to(device)).argmax(1).cpu() == y for x, y in validation]
    print(f"accuracy {torch.cat(right).float().mean():.1%}")


if __name__ == "__main__":
    main()
