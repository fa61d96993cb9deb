"""Exports a module with either of torch's ONNX exporters, and runs the file in onnxruntime."""

import io

import onnx
import onnxruntime
import pytest
import torch

either_exporter = pytest.mark.parametrize("dynamo", [False, True], ids=["tracer", "dynamo"])
quietly = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


def exported(module, x, dynamo):
    """The model, for an input with any number of rows."""
    if dynamo:
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        program = torch.onnx.export(module.eval(), (x,), dynamic_shapes=shapes, verbose=False)
        return program.model_proto
    file, axes = io.BytesIO(), {"x": {0: "rows"}}
    torch.onnx.export(module, (x,), file, dynamo=False, input_names=["x"], dynamic_axes=axes)
    return onnx.load_from_string(file.getvalue())


def runner(model):
    onnx.checker.check_model(model)
    onnxruntime.set_seed(0)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(x):
        feed = {each.name: x.numpy() for each in session.get_inputs()}
        return [torch.from_numpy(each) for each in session.run(None, feed)]

    return run
