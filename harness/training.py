"""In-process training and scoring, without the export, which takes longer than a small training run."""

import numpy as np
import torch

from dien_model.data.dataset import Dataset
from dien_model.data.index import build_index
from dien_model.data.logs import Logs, Sources
from dien_model.data.prepare import prepare_datasets
from dien_model.evaluation.eval_set import EvalSet
from dien_model.training.distributed import ProcessGroup
from dien_model.training.trainer import Trainer
from dien_tables import ReadOptions, Tables

CPU = ProcessGroup(torch.device("cpu"))


def prepare_dataset(tables, config, parent_encoder=None):
    return prepare_datasets(Sources(**tables), ReadOptions(), config, parent_encoder)[0]


def train_checkpoint(tables, config, parent=None):
    return Trainer(prepare_dataset(tables, config, parent and parent.encoder), config, CPU, parent=parent).run()


def encode_pairs(checkpoint, tables, pairs):
    with Tables() as reader:
        logs = Logs.read(reader, Sources(**tables, pairs=pairs), checkpoint.config, checkpoint.config.context)
        return Dataset.encode(logs, build_index(logs), checkpoint.encoder)


def predict_targets(checkpoint, data, with_counts=True, output=0):
    """Return the CTR of each encoded pair, in input order, or its CVR if `output` is 1."""
    target_N, rate_N = np.arange(len(data.targets.time)), np.empty(len(data.targets.time))
    eval_set = EvalSet(target_N, data.targets.item[:, None], np.zeros((len(target_N), 1), bool))
    outputs_N12 = eval_set.predict_outputs(data, checkpoint.build_network().predict, with_counts)
    rate_N[data.targets.row] = outputs_N12[:, 0, output]
    return rate_N


def predict_pairs(checkpoint, tables, pairs, with_counts=True, output=0):
    return predict_targets(checkpoint, encode_pairs(checkpoint, tables, pairs), with_counts, output)
