"""One row of a model's signature."""

from typing import Literal, NamedTuple

import numpy as np

DataType = Literal["BOOL", "INT32", "UINT32", "FP16", "FP32", "STRING"]

NUMPY_TYPES: dict[DataType, type[np.generic]] = {
    "BOOL": np.bool_,
    "INT32": np.int32,
    "UINT32": np.uint32,
    "FP16": np.float16,
    "FP32": np.float32,
    "STRING": np.object_,
}


class Tensor(NamedTuple):
    dtype: DataType
    dims: tuple[int, ...] = (1,)


Signature = dict[str, Tensor]
