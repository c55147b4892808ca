"""ONNX export of the full model, and of the subgraphs before, between and after its recurrences."""

import logging
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from dien_engine.version import ATTENTION, CTR, CVR, FIRST_GATES, GATES, INTEREST, MODEL, STAGES, STATES, STEERING
from dien_model.checkpoint_io import TABLE, TABLE_WEIGHT
from dien_model.features.encoder import Inputs
from dien_model.network.interests import Dien
from dien_model.network.model import CtrModel

OPSET = 20
IR_VERSION = 10  # older runtimes reject the default IR version of onnx


class _ExportWrapper(nn.Module):
    """Wraps `network` to also return its attention weights and the tensors at the subgraph boundaries."""

    def __init__(self, network: CtrModel) -> None:
        super().__init__()
        self.network = network
        self.output_names = [CTR, CVR] if network.conversion_head else [CTR]
        if hasattr(network.interest, "attention"):
            self.output_names += [ATTENTION]
        if isinstance(network.interest, Dien):
            self.output_names += [FIRST_GATES, STATES, GATES, INTEREST] + [STEERING] * bool(network.interest.top_steps)

    def forward(self, history: Tensor, clock: Tensor, situation: Tensor, ads: Tensor) -> list[Tensor]:
        captured: dict[str, Tensor] = {}
        hook_functions: dict[str, Any] = {
            "interest.extractor": lambda gru, inputs, output: captured.update(
                {FIRST_GATES: gru.compute_gates(inputs[0]), STATES: output}
            ),
            "interest.attention": lambda _, inputs, output: captured.update({ATTENTION: output}),
        }
        if isinstance(self.network.interest, Dien):
            hook_functions["interest"] = lambda dien, inputs, output: captured.update(
                {
                    GATES: dien.compute_gates(inputs[0]),
                    STEERING: dien.sparsify_attention(captured[ATTENTION]),
                    INTEREST: output,
                }
            )
        modules = self.network.named_modules()
        hooks = [
            module.register_forward_hook(hook_functions[name]) for name, module in modules if name in hook_functions
        ]
        rates = self.network(history, clock, situation, ads)
        captured |= {CTR: rates[..., 0], CVR: rates[..., 1]} if CVR in self.output_names else {CTR: rates}
        for hook in hooks:
            hook.remove()
        return [captured[name] for name in self.output_names]


def _trace_model(network: CtrModel, example: Inputs) -> ir.Model:
    users, steps, candidates = map(torch.export.Dim, ("users", "steps", "candidates"))
    wrapper = _ExportWrapper(network).eval().requires_grad_(False)
    for logger_name in ("torch.onnx", "onnx_ir", "onnxscript"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            wrapper,
            tuple(map(torch.from_numpy, example)),
            input_names=Inputs._fields,
            output_names=wrapper.output_names,
            dynamic_shapes=(
                {0: users, 1: steps},
                {0: users, 1: steps},
                {0: users},
                {0: users, 1: candidates},
            ),
            opset_version=OPSET,
            verbose=False,
        )
    assert program
    for node in ir.traversal.RecursiveGraphIterator(program.model.graph):
        node.metadata_props.clear()  # stack traces, which contain local paths
    return program.model


def _save_subgraph(model: ir.Model, inputs: Iterable[ir.Value], outputs: Iterable[ir.Value], path: Path) -> None:
    """Save the subgraph from `inputs` to `outputs` at `path`, with only the initializers that it uses."""
    graph = ir.convenience.extract(model.graph, list(inputs), list(outputs))
    onnx.save(ir.to_proto(ir.Model(graph, ir_version=IR_VERSION, producer_name="dien-ctr")), path)


def _find_downstream_values(graph: ir.Graph, *sources: ir.Value) -> set[ir.Value]:
    reached = set(sources)
    for node in graph:
        if reached.intersection(node.inputs):
            reached.update(node.outputs)
    return reached


def _find_boundary_values(graph: ir.Graph, cut: ir.Value, outputs: list[ir.Value]) -> list[ir.Value]:
    """Return the non-constant values that `outputs` depend on and that are not downstream of `cut`."""
    after, varying = _find_downstream_values(graph, cut), _find_downstream_values(graph, *graph.inputs)
    needed = dict.fromkeys(outputs)
    for node in reversed(graph):
        if any(value in needed and value in after and value is not cut for value in node.outputs):
            needed |= dict.fromkeys(filter(None, node.inputs))
    return [value for value in needed if value in varying and value not in after]


def _write_stage_graphs(model: ir.Model, values_by_name: dict[Any, ir.Value], directory: Path) -> None:
    graph, (first, between, after) = model.graph, (directory / name for name in STAGES)
    rates = [values_by_name[name] for name in (CTR, CVR) if name in values_by_name]
    head_inputs = _find_boundary_values(graph, values_by_name[INTEREST], rates)
    _save_subgraph(model, [values_by_name[INTEREST], *head_inputs], rates, after)
    required = [
        *(values_by_name[name] for name in (GATES, ATTENTION, STEERING) if name in values_by_name),
        *head_inputs,
    ]
    first_outputs = _find_boundary_values(graph, values_by_name[STATES], required)
    _save_subgraph(model, graph.inputs, [values_by_name[FIRST_GATES], *first_outputs], first)
    middle_outputs = [value for value in required if value not in first_outputs]
    _save_subgraph(
        model,
        [values_by_name[STATES], *_find_boundary_values(graph, values_by_name[STATES], middle_outputs)],
        middle_outputs,
        between,
    )


def _use_external_table(model: ir.Model, directory: Path) -> None:
    """Replace the embedding table initializer with an external-data reference to its .npy file."""
    table, weight = np.load(directory / TABLE, mmap_mode="r"), model.graph.initializers[f"network.{TABLE_WEIGHT}"]
    weight.const_value = ir.ExternalTensor(
        TABLE, table.offset, table.nbytes, ir.DataType.FLOAT, shape=ir.Shape(table.shape), name=str(weight.name)
    )


def write_graphs(network: CtrModel, example: Inputs, directory: Path) -> None:
    """Write the ONNX files to `directory`, which must already contain the embedding table."""
    model = _trace_model(network, example)
    _use_external_table(model, directory)
    values_by_name = {value.name: value for value in model.graph.outputs}
    _save_subgraph(
        model,
        model.graph.inputs,
        (values_by_name[name] for name in (CTR, ATTENTION, CVR) if name in values_by_name),
        directory / MODEL,
    )
    if isinstance(network.interest, Dien):
        _write_stage_graphs(model, values_by_name, directory)
