"""The baseline graph behind LitServe, a general model server, with its batching on: pip install litserve==0.2.19"""

import os
import sys

import litserve
import numpy as np
from redis import Redis

from benchmarks.baseline import Graph


class Ranker(litserve.LitAPI):
    def setup(self, device):
        self.graph, self.redis = Graph(os.environ["BASELINE_GRAPH"]), Redis.from_url(os.environ["BASELINE_REDIS"])

    def predict(self, requests):
        """A batch shares one round trip to Redis and one run of the graph."""
        pipeline = self.redis.pipeline(transaction=False)
        for request in requests:
            pipeline.lrange(f"history:{request['user_id']}", 0, -1)
        ads = [request["candidates"] for request in requests]
        rows = list(map(Graph.tile, pipeline.execute(), ads))
        [ctrs] = self.graph.session.run(None, {name: np.concatenate([row[name] for row in rows]) for name in rows[0]})
        parts = np.split(ctrs, np.cumsum(list(map(len, ads)))[:-1])
        return [
            {"scores": [{"ad_id": ad, "ctr": ctr} for ad, ctr in zip(ad_ids, part.tolist(), strict=True)]}
            for ad_ids, part in zip(ads, parts, strict=True)
        ]


if __name__ == "__main__":
    ranker = Ranker(max_batch_size=8, batch_timeout=0.001, api_path="/v1/rank")
    server = litserve.LitServer(ranker, accelerator="cpu", fast_queue=True)
    server.run("127.0.0.1", sys.argv[1], log_level="error", generate_client_file=False, access_log=False)
