import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from stoker.run.distributed.pickling import ForOtherRanks


class OnCard(torch.Tensor):
    """Stands in for a GPU's tensor, with the meta device as the receiver's GPU."""

    is_cpu, device = False, torch.device("meta", 3)

    def cpu(self):
        return self.as_subclass(torch.Tensor)


@dataclass(frozen=True)
class Result:
    scores: torch.Tensor
    rest: object


def test_a_gpu_tensor_in_any_object_arrives_on_the_receivers_device():
    on_card = torch.ones(2).as_subclass(OnCard)
    sent = Result(on_card, SimpleNamespace(deep=[on_card], labels=torch.arange(3)))
    received = pickle.loads(pickle.dumps(ForOtherRanks(sent)))
    for tensor in (received.scores, *received.rest.deep):
        assert type(tensor) is torch.Tensor
        assert (tensor.device, tensor.shape) == (torch.device("meta"), (2,))
    assert received.rest.labels.tolist() == [0, 1, 2]
