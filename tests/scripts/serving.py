"""Serve a model from three threads while a fourth reads its memory: serving.py CALLS"""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import torchprune_ds as tds

calls = int(sys.argv[1])
model = tds.init_weights(nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), 0)
tds.double_score(model[:2], seed=0)
tds.double_score(model[2:], seed=0, amount=0.5)
x = torch.randn(2, 256)
plain = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
plain.load_state_dict(tds.baked_state_dict(model))
expected = plain(x)


@torch.no_grad()
def serve(count):
    return sum(not torch.equal(model(x), expected) for _ in range(count))


sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(3) as pool:
    servers = [pool.submit(serve, len(range(first, calls, 3))) for first in range(3)]
    while not all(server.done() for server in servers):
        torch.save(model.state_dict(), io.BytesIO())
        for _ in range(100):
            for parameter in model.parameters():
                parameter.data_ptr()
print(f"{sum(server.result() for server in servers)} wrong in {calls} calls")
