"""Names for the values whose types Stoker does not choose. Each is `Any` to a type checker."""

from typing import Any, TypeAlias

import torch.utils.data

#: Anything that torch's loader accepts as a dataset. It need not subclass `Dataset`.
UserDataset: TypeAlias = Any
#: Anything that torch's loader accepts as a `sampler` or a `batch_sampler`.
UserSampler: TypeAlias = Any
#: What a dataset gives for one index.
Sample: TypeAlias = Any
#: What a `collate_fn` returns.
Batch: TypeAlias = Any
#: What a sampler gives for one sample: usually an int, but any object is allowed.
Index: TypeAlias = Any
#: What a batch sampler gives for one batch. With `batch_size=None`, a single index.
Indices: TypeAlias = Any
#: Any other object that comes from the user's program.
UserObject: TypeAlias = Any
#: Numbers, strings, bytes and containers of them, as `objects.serialization.to_plain` returns.
PlainData: TypeAlias = Any
#: What `__reduce__` or a pickler's `reducer_override` returns.
Reduction: TypeAlias = Any
#: torch's loader or any subclass of it, whatever its samples are.
AnyLoader: TypeAlias = torch.utils.data.DataLoader[Any]
