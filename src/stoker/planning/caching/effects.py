"""The library functions whose results can be cached, and the calls that draw random numbers.

A pure function's result depends on its arguments alone, and it changes nothing but those. A reader
also depends on the file that its first argument names. A call that is not listed may do anything.
"""

import enum
import functools
import io
import os
import pathlib
import random
import re
import sys
import types
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.objects.references import is_users_module
from stoker.planning.attributes import module_of
from stoker.randomness.generators import GENERATOR_TYPES, global_objects


class Effect(enum.Enum):
    """What a call does, beside computing its result."""

    PURE = enum.auto()
    #: It reads a file, which has to exist.
    READS = enum.auto()
    #: It looks whether a file is there.
    LOOKS = enum.auto()


#: By module, the names of the functions and classes with each effect.
DECLARED: dict[Effect, dict[str, str]] = {
    Effect.READS: {
        "builtins": "open",
        "os": "listdir",
        "gzip": "open",
        "wave": "open",
        "xml.etree.ElementTree": "parse",
        "pickle": "load",
        "json": "load",
        "numpy": "load loadtxt genfromtxt fromfile",
        "torch": "load",
        "pandas": "read_csv read_json read_parquet read_pickle",
        "PIL.Image": "open",
        "cv2": "imread",
        "scipy.io": "loadmat",
        "scipy.io.wavfile": "read",
        "h5py": "File",
        "soundfile": "info read SoundFile",
        "torchaudio": "load",
        "librosa": "load",
        "imageio": "imread",
        "imageio.v2": "imread",
        "imageio.v3": "imread",
        "skimage.io": "imread",
        "tifffile": "imread",
        "torchvision.io": "read_image read_file decode_image",
    },
    Effect.LOOKS: {"os.path": "exists isfile isdir getsize"},
    Effect.PURE: {
        "builtins": """abs all any bin bool bytearray bytes chr complex dict divmod enumerate filter
            float format frozenset hex int isinstance iter len list map max min next ord pow range
            reversed round set slice sorted str sum tuple type zip""",
        "math": """acos asin atan atan2 ceil cos degrees exp fabs floor gcd hypot isfinite isinf
            isnan log log10 log1p log2 pow prod radians sin sqrt tan tanh trunc""",
        "os": "fspath",
        "os.path": "basename dirname join normpath split splitext",
        "pathlib": "Path PurePath",
        "io": "BytesIO StringIO",
        "re": "compile findall fullmatch match search split sub",
        "copy": "copy deepcopy",
        "collections": "OrderedDict",
        "ast": "literal_eval",
        "base64": "b64decode",
        "csv": "reader DictReader",
        "gzip": "decompress",
        "zlib": "crc32 decompress",
        "struct": "unpack unpack_from",
        "json": "loads",
        "pickle": "loads",
        "numpy": """all amax amin any append arange argmax argmin argsort argwhere around array
            array_equal asarray ascontiguousarray atleast_1d atleast_2d atleast_3d average bincount
            bool_ broadcast_to clip column_stack concatenate convolve copy count_nonzero cross
            cumsum delete diag diff digitize dot dstack einsum empty empty_like expand_dims eye
            flatnonzero flip fliplr flipud float16 float32 float64 frombuffer fromstring full
            full_like gradient hamming hanning histogram hstack insert int16 int32 int64 int8 interp
            isclose isin linspace max mean median meshgrid min moveaxis nan_to_num nanmax nanmean
            nanmin nanstd nonzero ones ones_like outer pad percentile prod ptp quantile ravel repeat
            reshape resize roll rollaxis rot90 round searchsorted shape sort split squeeze stack std
            sum swapaxes take take_along_axis tile transpose tril triu uint16 uint32 uint8 unique
            unpackbits var vstack where zeros zeros_like""",
        "numpy.fft": "fft fft2 fftshift ifft ifft2 ifftshift irfft rfft",
        "numpy.linalg": "det inv norm",
        "torch": """BoolTensor ByteTensor DoubleTensor FloatTensor IntTensor LongTensor Tensor abs
            arange argmax as_tensor cat clamp clip cos cumsum exp eye flatten flip from_numpy full
            full_like hann_window is_tensor isnan linspace log log10 log1p matmul max mean meshgrid
            min nan_to_num nonzero norm ones ones_like permute pow reshape round sigmoid sin sqrt
            squeeze stack std stft sum tensor transpose unique unsqueeze where zeros zeros_like""",
        "torch.nn.functional": "avg_pool2d interpolate max_pool2d normalize one_hot pad",
        "torch.fft": "fft fft2 rfft",
        "pandas": "isna isnull notna notnull",
        "PIL.Image": "alpha_composite blend composite fromarray frombytes merge new",
        "PIL.ImageOps": """autocontrast contain equalize exif_transpose expand fit flip grayscale
            invert mirror pad""",
        "PIL.ImageFilter": "BoxBlur GaussianBlur MedianFilter",
        "cv2": """Canny GaussianBlur Laplacian Sobel addWeighted bilateralFilter bitwise_and
            bitwise_not bitwise_or blur boundingRect copyMakeBorder cvtColor dilate
            distanceTransform equalizeHist erode fillPoly findContours flip getAffineTransform
            getPerspectiveTransform getRotationMatrix2D getStructuringElement imdecode medianBlur
            merge morphologyEx normalize pyrDown remap resize rotate split threshold transpose
            warpAffine warpPerspective""",
        "scipy.signal": """butter convolve decimate detrend fftconvolve filtfilt hilbert lfilter
            medfilt resample resample_poly savgol_filter sosfilt sosfiltfilt spectrogram stft
            welch""",
        "scipy.ndimage": """affine_transform binary_dilation binary_erosion binary_fill_holes
            convolve distance_transform_edt gaussian_filter gaussian_filter1d label map_coordinates
            median_filter rotate shift sobel uniform_filter zoom""",
        "scipy.fft": "dct fft fft2 ifft irfft rfft",
        "scipy.sparse": "issparse",
        "scipy.spatial.distance": "cdist pdist squareform",
        "skimage.color": "gray2rgb rgb2gray rgb2hsv rgb2lab",
        "skimage.transform": "rescale resize",
        "librosa": "amplitude_to_db power_to_db resample stft to_mono",
        "librosa.feature": "melspectrogram mfcc",
        "torchaudio.functional": "resample",
        "torchvision": "get_image_backend",
        "torchvision.io": "decode_jpeg decode_png",
        "torchvision.transforms": "CenterCrop Compose Grayscale Normalize Resize ToTensor",
        "torchvision.transforms.functional": """center_crop convert_image_dtype crop hflip normalize
            pad pil_to_tensor resize rgb_to_grayscale to_grayscale to_pil_image to_tensor vflip""",
        "torchvision.transforms.v2.functional": """center_crop crop normalize pad pil_to_tensor
            resize to_dtype to_image to_pil_image""",
    },
}

#: These may give objects of any class.
UNPICKLING = frozenset(
    {"numpy.load", "pandas.read_pickle", "pickle.load", "pickle.loads", "torch.load"}
)
#: torchvision's transforms that draw nothing, and that leave an image as bytes.
KEEP_BYTES = frozenset({"CenterCrop", "Grayscale", "Pad", "RGB", "Resize", "ToPILImage"})
_PURE_TRANSFORMS = KEEP_BYTES | {
    *("ConvertImageDtype", "ImageClassification", "Normalize", "PILToTensor"),
    *("ToDtype", "ToImage", "ToPureTensor", "ToTensor"),
}
# The methods of these change at most their own object, except for the ones named next.
_PURE_RECEIVERS = {
    *(str, bytes, bytearray, int, float, complex, tuple, list, dict, OrderedDict, set, frozenset),
    *(np.ndarray, np.memmap, torch.Tensor, torch.Size, re.Pattern, re.Match),
    *(io.BufferedReader, io.BytesIO, io.FileIO, io.StringIO, io.TextIOWrapper),
}
_PURE_MODULES = (
    *("PIL.", "h5py._hl.", "numpy.lib.", "soundfile", "wave", "gzip", "xml.etree."),
    "stoker.planning.calls.opening",
)
_IMPURE_METHODS = re.compile(
    r"backward|cuda|dump|effect_spread|parse|register_.*|save|share_memory_|show|tofile|write.*"
)
_PANDAS_METHODS = re.compile(
    r"abs|astype|clip|copy|diff|drop|dropna|ffill|fillna|get|interpolate|items|max|mean|median|min"
    r"|reset_index|sort_values|std|sum|to_(dict|numpy)|to_?list"
)
_PATH_METHODS = {
    **dict.fromkeys(("open", "read_bytes", "read_text"), Effect.READS),
    **dict.fromkeys(("exists", "is_dir", "is_file"), Effect.LOOKS),
    **dict.fromkeys(("as_posix", "joinpath", "with_name", "with_stem", "with_suffix"), Effect.PURE),
}
_WRITING_MODE = re.compile(r"[rbt]*[wax+c][bt+-]*")
_TORCH_DRAWS = "bernoulli multinomial normal rand rand_like randint randn randn_like randperm"
_DRAWS = {id(getattr(torch, name)) for name in _TORCH_DRAWS.split()}
_GENERATOR_CLASSES = (np.random.default_rng, np.random.RandomState, random.Random)
_METHOD_TYPES = (types.MethodType, types.BuiltinMethodType)


class Declaration(NamedTuple):
    """A listed function, held so that its `id` stays its own, with its name and its effect."""

    function: Any
    name: str
    effect: Effect


_declared: dict[int, Declaration] = {}
_modules_seen = 0


def declare(function: Any, name: str, effect: Effect) -> None:
    """Lists one more function."""
    _declared[id(function)] = Declaration(function, name, effect)


def declaration_of(function: Any) -> Declaration | None:
    """Returns a function's entry in the list, if its library has been imported."""
    global _modules_seen
    if _modules_seen != len(sys.modules):
        _modules_seen = len(sys.modules)
        for effect, modules in DECLARED.items():
            for module in filter(sys.modules.get, modules):
                for name in modules[module].split():
                    if is_library_code(found := vars(sys.modules[module]).get(name)):
                        declare(found, f"{module}.{name}", effect)
    return _declared.get(id(function))


def effect_of(function: Any) -> Effect | None:
    """Returns the effect of calling this, or None if it is unknown."""
    if (declaration := declaration_of(function)) is not None:
        return declaration.effect
    if type(function) in _METHOD_TYPES:
        return _of_method(function)
    # `frompyfunc` makes a ufunc of any function, which takes objects.
    is_ufunc = type(function) is np.ufunc and "O" not in "".join(function.types[:1])
    is_pure = is_ufunc or is_pure_transform(function) or is_tokenizer(function)
    return Effect.PURE if is_pure else None


def _of_method(method: Any) -> Effect | None:
    kind = type(receiver := method.__self__)
    name = getattr(method, "__name__", "")
    if not is_library_code(getattr(method, "__func__", method)):
        return None
    if issubclass(kind, pathlib.PurePath):
        return _PATH_METHODS.get(name) if kind.__module__.startswith("pathlib") else None
    if kind is np.ufunc:
        return effect_of(receiver)
    if kind in _PURE_RECEIVERS or issubclass(kind, np.generic):
        is_pure = not _IMPURE_METHODS.fullmatch(name)
    elif module_of(receiver).startswith("pandas"):
        is_pure = bool(_PANDAS_METHODS.fullmatch(name))
    elif is_tokenizer(receiver):
        is_pure = name in ("__call__", "encode", "encode_plus", "tokenize", "convert_tokens_to_ids")
    else:
        is_listed = module_of(receiver).startswith(_PURE_MODULES)
        is_encoding = kind.__name__ == "BatchEncoding" and name != "to"
        is_pure = (is_listed or is_encoding) and not _IMPURE_METHODS.fullmatch(name)
    return Effect.PURE if is_pure else None


def is_library_code(value: Any) -> bool:
    """Returns whether something is callable, and was not put in a library's place by the user."""
    if type(value) is types.FunctionType:
        home = value.__globals__.get("__name__")
    elif type(value) is functools.partial:
        return is_library_code(value.func)
    else:
        home = value.__module__ if isinstance(value, type) else module_of(value)
    return callable(value) and not is_users_module(home) and home != "unittest.mock"


def is_pure_transform(value: Any) -> bool:
    """Returns whether a value is a transform of torchvision's that draws nothing."""
    if not module_of(value).startswith("torchvision.transforms."):
        return False
    if type(value).__name__ == "Compose" and type(value.transforms) in (list, tuple):
        return all(map(is_pure_transform, value.transforms))
    return type(value).__name__ in _PURE_TRANSFORMS


def is_tokenizer(value: Any) -> bool:
    """Returns whether a value is one of Hugging Face's fast tokenizers, with no dropout."""
    if not module_of(value).startswith(("transformers.", "tokenizers")):
        return False
    core = vars(value).get("_tokenizer", value) if hasattr(value, "__dict__") else value
    is_core = (module_of(core), type(core).__name__) == ("tokenizers", "Tokenizer")
    return is_core and not (getattr(core.model, "dropout", 0) or getattr(core.model, "alpha", 0))


def file_argument(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Returns the path that a reader is given, or None for a stream.

    Raises `ValueError` if it may write, or may read other files than that.
    """
    receiver = getattr(function, "__self__", None)
    source, *options = [receiver, *arguments] if isinstance(receiver, os.PathLike) else arguments
    modes = [each for each in (*options, *keywords.values()) if type(each) is str]
    if type(source) is int or any(map(_WRITING_MODE.fullmatch, modes)):
        raise ValueError("it is given a descriptor, or may write")
    if not isinstance(source, str | bytes | os.PathLike):
        if not hasattr(type(source), "read") and not isinstance(source, torch.Tensor):
            raise ValueError("it may be given several paths")
        return None
    opens_files = effect_of(function) is Effect.READS and function is not os.listdir
    if opens_files and os.path.isdir(source):
        raise ValueError("it may read the files in a directory")
    return os.fspath(source)


def is_draw(function: Any) -> bool:
    """Returns whether calling this is one of the usual ways to draw from some generator."""
    is_method = type(function) in _METHOD_TYPES
    return id(function) in _DRAWS or (is_method and isinstance(function.__self__, GENERATOR_TYPES))


def is_unrepeatable(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Returns whether a call draws from a global generator, or makes one without a seed."""
    if any(function is kind for kind in _GENERATOR_CLASSES):
        return all(each is None for each in (*arguments, *keywords.values()))
    if id(function) in _DRAWS:
        return keywords.get("generator") is None
    is_reading = getattr(function, "__name__", "").startswith("get") if is_draw(function) else True
    return not is_reading and any(function.__self__ is each for each in global_objects())
