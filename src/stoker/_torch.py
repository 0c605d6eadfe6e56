"""Every private name of torch that Stoker touches, so that an upgrade is checked in one place."""

import codecs
import contextlib
import ctypes
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch.nn.modules import module as _module
from torch.utils.data import BatchSampler, DataLoader
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import pin_memory as _pin_memory
from torch.utils.data._utils import worker as _worker
from torch.utils.data.datapipes.datapipe import _DataPipeSerializationWrapper

from stoker._types import AnyLoader, Reduction, UserDataset, UserObject

IteratorFactory = Callable[[AnyLoader], Any]

#: The installed torch's major and minor numbers.
VERSION = tuple(map(int, torch.__version__.split(".")[:2]))

if VERSION < (2, 5):
    # States hold bytes, which `torch.load(weights_only=True)` allows only from then on.
    torch.serialization.add_safe_globals([codecs.encode])

#: Whether `BatchSampler` cuts with `islice` and `zip`, as it does since torch 2.6. It then calls
#: `iter()` for each batch, and with `drop_last` reads `batch_size` only once.
SLICES_BATCHES = "islice" in BatchSampler.__iter__.__code__.co_names

collate: Callable[..., Any] = _collate.collate
collate_fn_map: dict[Any, Callable[..., Any]] = _collate.default_collate_fn_map
collate_tensors: Callable[..., Any] = _collate.collate_tensor_fn
collate_arrays: Callable[..., Any] = _collate.collate_numpy_array_fn
collate_numpy_scalars: Callable[..., Any] = _collate.collate_numpy_scalar_fn
collate_ints: Callable[..., Any] = _collate.collate_int_fn
collate_floats: Callable[..., Any] = _collate.collate_float_fn
collate_strings: Callable[..., Any] = _collate.collate_str_fn
pin_memory: Callable[[Any, str | None], Any] = _pin_memory.pin_memory

# The hooks of one module, and those of all modules.
_MODULE_HOOKS = {
    f"_{kind}_hooks": f"_global_{kind}_hooks"
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
}

#: Whether this thread is being profiled.
profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
#: How many modes, such as a default device, change what torch's functions do in this thread.
function_modes: Callable[[], int] = torch._C._len_torch_function_stack


def index_sampler(loader: AnyLoader) -> Iterable[Any]:
    """Returns the sampler that gives one item for each batch. Subclasses may override it."""
    sampler: Iterable[Any] = loader._index_sampler
    return sampler


def replace_iterator_factory(factory: IteratorFactory) -> IteratorFactory:
    """Replaces `DataLoader._get_iterator`, and returns the method that was there."""
    replaced = DataLoader._get_iterator
    DataLoader._get_iterator = factory  # type: ignore[method-assign, assignment]
    return replaced


def is_batched(loader: AnyLoader) -> bool:
    """Returns whether the loader batches samples, which it does unless `batch_size=None`."""
    return bool(loader._auto_collation)


def reported_length(loader: AnyLoader) -> int | None:
    """Returns the length of the loader's stream, as of the last `len(loader)`."""
    return loader._IterableDataset_len_called


def owns_memory(tensor: torch.Tensor) -> bool:
    """Returns whether nothing else, in this process or another, can reach `tensor`'s memory."""
    storage = tensor.untyped_storage()
    # Memory that came from NumPy, a file or shared memory, or went to NumPy, is not resizable.
    return storage.resizable() and _holders(tensor, storage) == _LONE_HOLDERS


def _read_use_count(address: int) -> int:
    """Reads a storage's use count before torch 2.8. It follows the vtable pointer."""
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


_storage_use_count = getattr(torch._C, "_storage_Use_Count", _read_use_count)


def _holders(tensor: Any, storage: torch.UntypedStorage) -> tuple[int, ...]:
    return tensor._use_count(), _storage_use_count(storage._cdata), sys.getrefcount(storage)


def _lone_holders() -> tuple[int, ...] | None:
    """Returns `_holders` of an unshared tensor, or None if sharing would not change it."""
    tensor = torch.empty(1, device="cpu")
    storage = tensor.untyped_storage()
    alone = _holders(tensor, storage)
    second = tensor.detach()
    return alone if _holders(second, storage)[1] > alone[1] else None


_LONE_HOLDERS = _lone_holders()


def process_group_token() -> bytes | None:
    """Returns random bytes that the process group agrees on, if any. It is no collective call."""
    distributed = torch.distributed
    if not distributed.is_available() or not distributed.is_initialized():
        return None
    store = distributed.distributed_c10d._get_default_store()
    return bytes(store.compare_set("stoker/job", "", os.urandom(16).hex()))


def generator_address(generator: torch.Generator) -> int:
    """Returns the address of the C++ object behind a generator."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def version_counter(tensor: torch.Tensor) -> int:
    """Returns a number that grows with each in-place change to the tensor."""
    return 0 if tensor.is_inference() else tensor._version


def keeps_tv_tensors() -> bool:
    """Returns whether `tv_tensors.set_return_type` makes operations keep their subclasses."""
    helpers = sys.modules["torchvision.tv_tensors._torch_function_helpers"]
    return bool(helpers._must_return_subclass())


def is_visions_fromarray(function: Any) -> bool:
    """Returns whether torchvision's datasets call this in the place of `Image.fromarray`."""
    utilities = sys.modules.get("torchvision.utils")
    is_there = type(function) is FunctionType and function.__name__ == "_Image_fromarray"
    return is_there and function.__globals__ is getattr(utilities, "__dict__", None)


def vision_preset(name: str) -> type:
    """Returns one of the classes whose instances `weights.transforms()` returns."""
    kind: type = getattr(importlib.import_module("torchvision.transforms._presets"), name)
    return kind


def inverse_affine_matrix(*, of_v2: bool) -> Callable[..., list[float]]:
    """Returns torchvision's function from a centre, angle, shift, scale and shear to a matrix.

    v2 has its own, which rounds differently.
    """
    module = "v2.functional._geometry" if of_v2 else "functional"
    functional: Any = sys.modules[f"torchvision.transforms.{module}"]
    function: Callable[..., list[float]] = functional._get_inverse_affine_matrix
    return function


def gaussian_kernel(*, of_v2: bool) -> Callable[..., torch.Tensor]:
    """Returns torchvision's function from sizes, sigmas, a dtype and a device to the weights."""
    module = "v2.functional._misc" if of_v2 else "_functional_tensor"
    functional: Any = sys.modules[f"torchvision.transforms.{module}"]
    function: Callable[..., torch.Tensor] = functional._get_gaussian_kernel2d
    return function


def augmentation_table(transform: UserObject) -> dict[str, tuple[Any, bool]] | None:
    """Returns the live table of operations that one of v2's auto-augmentations has."""
    return getattr(transform, "_AUGMENTATION_SPACE", None)


def augmentation_space(
    transform: UserObject, bins: int, height: int, width: int
) -> list[tuple[str, list[float], bool]]:
    """Returns an auto-augmentation's operations: names, magnitudes, and whether they are signed."""
    if (table := augmentation_table(transform)) is not None:
        space = {name: (make(bins, height, width), sign) for name, (make, sign) in table.items()}
    elif type(transform).__name__ == "TrivialAugmentWide":
        space = transform._augmentation_space(bins)
    else:
        space = transform._augmentation_space(bins, (height, width))
    return [
        (name, [] if values is None or not values.ndim else values.double().tolist(), is_signed)
        for name, (values, is_signed) in space.items()
    ]


def kernels_of(function: Callable[..., Any]) -> dict[type, Any] | None:
    """Returns the live table by which a torchvision v2 function dispatches on its input."""
    utilities = sys.modules.get("torchvision.transforms.v2.functional._utils")
    return None if utilities is None else utilities._KERNEL_REGISTRY.get(function)


def is_modules_call(kind: type) -> bool:
    """Returns whether calling a subclass of `nn.Module` runs what `nn.Module` has for that."""
    return kind.__call__ is torch.nn.Module.__call__


def only_calls_forward(module: torch.nn.Module) -> bool:
    """Returns whether calling `module` runs torch's own code, and no hook, to reach `forward`."""
    fields = module.__dict__
    shared = vars(_module)
    for method in (type(module).__call__, module._call_impl):
        if getattr(method, "__globals__", None) is not shared:
            return False
    for name, global_name in _MODULE_HOOKS.items():
        if fields.get(name, True) or shared[global_name]:
            return False
    return module._compiled_call_impl is None and not torch._C._get_tracing_state()


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Leaves this thread's modes, such as a default device, for a while."""
    with contextlib.ExitStack() as undo:
        while function_modes():
            undo.enter_context(torch.overrides._pop_mode_temporarily())
        yield


class WorkerInfo(_worker.WorkerInfo):
    """A `get_worker_info()` result that records whether the dataset has read it."""

    consulted = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "seed", "dataset"):
            WorkerInfo.consulted = True
        return super().__getattribute__(name)


def set_worker_info(
    worker: int, workers: int, seed: int, dataset: UserDataset, *, watched: bool
) -> None:
    """Sets what `get_worker_info()` returns. With `watched`, reading it is recorded."""
    kind = WorkerInfo if watched else _worker.WorkerInfo
    _worker._worker_info = kind(id=worker, num_workers=workers, seed=seed, dataset=dataset)


def replace_worker_info(info: _worker.WorkerInfo | None) -> None:
    """Sets what `get_worker_info()` returns in this process."""
    _worker._worker_info = info


def redirect_shared_storage(allocate: Callable[[int], torch.UntypedStorage]) -> None:
    """Replaces the `/dev/shm` allocation that torch's and PyG's collation make in a worker."""
    original: UserObject = torch.UntypedStorage._new_shared

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        if torch.device(device).type == "cpu":
            return allocate(size)
        return original(size, device=device)

    torch.UntypedStorage._new_shared = staticmethod(new_shared)  # type: ignore[method-assign]


def reduce_datapipe_wrapper(obj: object) -> tuple[Any, ...] | None:
    """Reduces the loader's DataPipe wrapper, which would pickle its pipe with a plain pickler."""
    if isinstance(obj, _DataPipeSerializationWrapper):
        return type(obj), (vars(obj)["_datapipe"],)
    return None


def reduce_tensor_subclass(tensor: torch.Tensor, protocol: int) -> Reduction:
    """Reduces a subclass to a plain tensor and its state, without the rest of its storage."""
    reduced = tensor.__reduce_ex__(protocol)
    if reduced[0] is not torch._tensor._rebuild_from_type_v2 or tensor.requires_grad:
        return reduced
    rebuild, kind, _, state = reduced[1]
    if rebuild not in (torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3):
        return reduced
    with torch._C.DisableTorchFunctionSubclass():
        plain = tensor.as_subclass(torch.Tensor)
    return reduced[0], (_same, kind, (plain,), state)


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
