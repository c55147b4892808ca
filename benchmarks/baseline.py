"""The usual way to serve DIEN: a graph with one row for each candidate, behind a plain FastAPI handler."""

import logging
import os
import warnings

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort
from fastapi import FastAPI
from pydantic import BaseModel
from redis.asyncio import Redis

ITEMS, CATEGORIES, FIELD, HIDDEN = 200_000, 20, 18, 36


def export(steps, path):
    """The paper's sizes and random weights, with the AUGRU unrolled at exactly this length."""
    import torch
    from torch import nn

    class Tiled(nn.Module):
        def __init__(self):
            super().__init__()
            self.items, self.categories = nn.Embedding(ITEMS, FIELD), nn.Embedding(CATEGORIES, FIELD)
            self.extractor = nn.GRU(2 * FIELD, HIDDEN, batch_first=True)
            self.bilinear = nn.Linear(2 * FIELD, HIDDEN, bias=False)
            self.from_input, self.from_state = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, 3 * HIDDEN)
            layers = nn.Linear(HIDDEN + 2 * FIELD, 200), nn.PReLU(), nn.Linear(200, 80), nn.PReLU(), nn.Linear(80, 1)
            self.head = nn.Sequential(*layers)

        def embed(self, codes):
            return torch.cat([self.items(codes[..., 0]), self.categories(codes[..., 1])], -1)

        def forward(self, history, ads):
            ad, (states, _) = self.embed(ads), self.extractor(self.embed(history))
            attention = (states @ self.bilinear(ad)[..., None]).softmax(1)
            state = torch.zeros_like(states[:, 0])
            for t in range(steps):
                x, s = self.from_input(states[:, t]).chunk(3, -1), self.from_state(state).chunk(3, -1)
                update = attention[:, t] * torch.sigmoid(x[0] + s[0])
                state = (1 - update) * state + update * torch.tanh(x[2] + torch.sigmoid(x[1] + s[1]) * s[2])
            return torch.sigmoid(self.head(torch.cat([state, ad], -1)))[:, 0]

    example = torch.zeros(3, steps, 2, dtype=torch.long), torch.zeros(3, 2, dtype=torch.long)
    axes = {"history": {0: "rows"}, "ads": {0: "rows"}}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Tiled().eval(), example, path, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    return path


class Graph:
    def __init__(self, path):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = ort.InferenceSession(path, options)

    @staticmethod
    def tile(history, ads):
        def encode(ids):
            codes = np.array([int(each) for each in ids]) % ITEMS
            return np.stack([codes, codes % CATEGORIES], -1)

        return {"history": np.tile(encode(history), (len(ads), 1, 1)), "ads": encode(ads)}

    def score(self, history, ads):
        return self.session.run(None, self.tile(history, ads))[0]


class Request(BaseModel):
    user_id: str
    candidates: list[str]


class Score(BaseModel):
    ad_id: str
    ctr: float


class Reply(BaseModel):
    scores: list[Score]


def server():
    """For `uvicorn --factory`. It has no metrics, keys or limits."""
    app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False})
    graph, redis = Graph(os.environ["BASELINE_GRAPH"]), Redis.from_url(os.environ["BASELINE_REDIS"])

    @app.post("/v1/rank")
    async def rank(request: Request) -> Reply:
        ctrs = graph.score(await redis.lrange(f"history:{request.user_id}", 0, -1), request.candidates).tolist()
        return {"scores": [{"ad_id": ad, "ctr": ctr} for ad, ctr in zip(request.candidates, ctrs, strict=True)]}

    return app
