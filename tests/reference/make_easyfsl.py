"""Write easyfsl.npz: easyfsl's outputs on seeded features and weights. Needs the `bench` extra."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import torch
from flax.traverse_util import flatten_dict

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parent), str(HERE.parents[1] / "benchmarks")]

from easyfsl_peers import PEERS, finetune  # noqa: E402
from episodes import clustered, random_variables  # noqa: E402

from fsl_jax import heads  # noqa: E402

WAYS, SHOTS, QUERIES = 3, 2, 4
# Case: head, peer, positions, channels. Relation pools up from 4 x 4 and down from 7 x 7, and
# PT-MAP takes its Gram form only where the channels outnumber the images.
CASES = {name: (name, peer, 1, 24) for name, peer in PEERS.items()} | {
    "relation": ("relation", PEERS["relation"], 16, 6),
    "relation_7x7": ("relation", PEERS["relation"], 49, 6),
    "pt_map_narrow": ("pt_map", PEERS["pt_map"], 1, 8),
    "finetune": ("tim", finetune, 1, 24),
}


def main():
    arrays = {}
    for case, (name, build, positions, channels) in CASES.items():
        peer = build(positions, channels)
        support, query, _ = clustered(0, WAYS, SHOTS, QUERIES, positions, channels)
        support, query = np.abs(support), np.abs(query)
        variables = random_variables(heads.build(name, **peer.options), (positions, channels))
        logits = peer.load(variables)(torch.tensor(support), torch.tensor(query)).numpy()
        about = json.dumps({"name": name, **peer.options})
        entry = {"head": about, "support": support, "query": query, "logits": logits}
        arrays[case] = entry | {"variables": jax.device_get(variables)}
    np.savez_compressed(HERE / "easyfsl.npz", **flatten_dict(arrays, sep="/"))


if __name__ == "__main__":
    main()
