"""DIEN from the research libraries, at the paper's sizes. Each is a function of tiled codes [rows, steps, 2].

pip install pandas pyarrow tqdm && pip install --no-deps torch-rechub==0.9.0 deepctr-torch==0.3.0
"""

import sys
from types import SimpleNamespace

import torch

from benchmarks.baseline import FIELD

NAMES = ("item", "category")


def build_rechub(sizes):
    """Return the model, and a function that computes its CTRs and auxiliary loss."""
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models.ranking import DIEN

    def make_sequence_features(prefix):
        return [
            SequenceFeature(f"{prefix}{name}", size, FIELD, "concat", shared_with=name, padding_idx=0)
            for name, size in zip(NAMES, sizes, strict=True)
        ]

    targets = [SparseFeature(name, size, FIELD, padding_idx=0) for name, size in zip(NAMES, sizes, strict=True)]
    model = DIEN(
        [SparseFeature("user", 2, FIELD)],
        make_sequence_features("seen_"),
        make_sequence_features("unseen_"),
        targets,
        {"dims": [200, 80]},
    )

    def run_forward(history, unseen, ads):
        parts = {"": ads, "seen_": history, "unseen_": unseen}
        inputs = {f"{prefix}{name}": codes[..., f] for prefix, codes in parts.items() for f, name in enumerate(NAMES)}
        return model(inputs | {"user": torch.ones(len(ads), dtype=torch.long)})

    return model, run_forward


def build_deepctr(sizes, steps):
    sys.modules["deepctr_torch.utils"] = SimpleNamespace(check_version=lambda _: None)  # disables its update check
    from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat
    from deepctr_torch.models import DIEN

    columns = [SparseFeat(name, size, FIELD) for name, size in zip(NAMES, sizes, strict=True)]
    columns += [
        VarLenSparseFeat(SparseFeat(f"hist_{name}", size, FIELD, embedding_name=name), steps, length_name="seq_length")
        for name, size in zip(NAMES, sizes, strict=True)
    ]
    model = DIEN(columns, list(NAMES), gru_type="AUGRU", dnn_hidden_units=(200, 80)).eval()

    def run_forward(history, _, ads):
        lengths = torch.full((len(ads), 1), steps)
        return model(torch.cat([ads, history[..., 0], lengths, history[..., 1]], 1).float())

    return model, run_forward
