"""Read a model with its large weights apart, as arrays.

Parsing the file whole would hold every weight twice, and the GIL for as long as that takes.
"""

import io

import numpy as np
from onnx import ModelProto, TensorProto, helper

from symserve.arrays import Array
from symserve.outline import merge_all_but, weight_spans

#: A smaller constant may be a shape or another setting, which has to stay in the graph.
_LARGE_BYTES = 4096


def read_apart(file: io.BufferedIOBase) -> tuple[ModelProto, dict[str, Array]]:
    """The model, in which each large weight has become an input, and the values of those."""
    model, weights = ModelProto(), {}
    for span in weight_spans(file, model):
        tensor = TensorProto()
        data = list(merge_all_but([TensorProto.RAW_DATA_FIELD_NUMBER], file, span, tensor))
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        for start, end in data[-1:]:
            file.seek(start)
            if end - start >= _LARGE_BYTES and dtype.isbuiltin == 1:
                content = np.empty(end - start, np.uint8)
                file.readinto(content.data)
                weights[tensor.name] = content.view(dtype).reshape(tensor.dims)
            else:
                tensor.raw_data = file.read(end - start)
        if tensor.name not in weights:
            model.graph.initializer.append(tensor)
    listed = {value.name for value in model.graph.input}
    model.graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in weights.items()
        if name not in listed
    )
    return model, weights
