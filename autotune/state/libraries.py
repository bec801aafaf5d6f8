"""What is known of libraries whose work Python cannot see. None of them is imported here."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from autotune.loaders.reachable import attributes_of

# Functions that open the file which they are given, in C.
READERS = (
    *(f"cv2:{name}" for name in ("imread", "imreadmulti", "VideoCapture", "haveImageReader")),
    "h5py._hl.files:make_fid",
    "soundfile:SoundFile.__init__",
    *("torchvision.io:read_file", "torchvision.io.image:read_file"),
    *("safetensors:safe_open", "safetensors.torch:safe_open", "safetensors.numpy:safe_open"),
    *("pyarrow:memory_map", "pyarrow:OSFile", "pyarrow.parquet:read_table"),
    *("av:open", "decord:VideoReader.__init__", "SimpleITK:ReadImage", "lmdb:open"),
    *("torchaudio:load", "torchaudio:info", "torchcodec._core:create_from_file"),
)
OPENERS = ("builtins:open", "io:open", "tokenize:_builtin_open")  # the last is linecache's
# Those that only ask about it, and raise no audit event.
ASKERS = ("os:stat", "os:lstat", "os:access", "os:readlink", "pathlib:_NormalAccessor.stat")
WRITERS = (
    *("torch.serialization:_open_zipfile_writer", "cv2:imwrite", "cv2:VideoWriter"),
    *("safetensors.torch:serialize_file", "safetensors.numpy:serialize_file"),
    *("torchvision.io:write_file", "torchvision.io.image:write_file", "SimpleITK:WriteImage"),
    "torchaudio:save",
)
DATABASES = ("sqlite3:connect",)
PRINTERS = ("builtins:print", "logging:Logger.callHandlers")
# They draw from a generator that can be seeded, and not read.
DRAWS = tuple(f"cv2:{name}" for name in ("randu", "randn", "randShuffle", "kmeans", "grabCut"))
# A process may call them only once.
ONCE = frozenset({"set_num_interop_threads", "set_start_method"})
# Settings that change what a library's functions give.
SWITCHES = (
    *("PIL.ImageFile:LOAD_TRUNCATED_IMAGES", "PIL.Image:MAX_IMAGE_PIXELS"),
    "torchvision:_image_backend",
    "torchvision.tv_tensors._torch_function_helpers:_TORCHFUNCTION_SUBCLASS",
)
SWITCH_GETTERS = ("cv2:useOptimized",)
SHOWS_A_WARNING = ("warnings:_showwarnmsg",)

# Their objects hold nothing that a sample is made of, or only speak to an outside service.
_STATELESS_PACKAGES = frozenset(
    "_struct _thread abc aiohttp asyncio azure boto3 botocore concurrent enum fsspec gcsfs httpx"  # noqa: SIM905
    " logging numba pathlib re redis regex requests s3fs ssl threading tiktoken tqdm typing urllib3"
    " _cffi_backend cffi".split()
)
_STATELESS_CLASSES = frozenset(
    "_ctypes.CFuncPtr builtins.CoreBPE builtins.code builtins.getset_descriptor"  # noqa: SIM905
    " builtins.member_descriptor builtins.method_descriptor builtins.method-wrapper"
    " builtins.wrapper_descriptor ctypes.CDLL multiprocessing.SemLock multiprocessing.Event"
    " multiprocessing.Condition multiprocessing.BaseContext numpy.dtype numpy.ufunc"
    " numpy._ArrayFunctionDispatcher random.SystemRandom torch.DataLoader torch.OpOverload"
    " torch.OpOverloadPacket torch.ScriptFunction torch.device torch.dtype torch.layout"
    " torch.memory_format _queue.SimpleQueue builtins.property types.UnionType"
    " types.GenericAlias".split()
)
_SAMPLING = frozenset({"enable_sampling", "SampleEncodeAsIds", "SampleEncodeAsPieces"})


def names_of(kind: Any) -> tuple[str, ...]:
    """As "package.Class", for it and its bases."""
    return _names_of(kind)


@functools.lru_cache(maxsize=1024)
def _names_of(kind: type) -> tuple[str, ...]:
    return tuple(f"{str(b.__module__).partition('.')[0]}.{b.__name__}" for b in kind.__mro__)


def is_stateless(kind: type) -> bool:
    own, *bases = names_of(kind)
    if "_thread._local" in (own, *bases):
        return False
    return (
        own.partition(".")[0] in _STATELESS_PACKAGES
        or not _STATELESS_CLASSES.isdisjoint((own, *bases))
        or "enum.Enum" in bases
    )


def is_immutable(kind: type) -> bool:
    """For values that may be large, and so are better compared by identity."""
    names = names_of(kind)
    return "pandas.Index" in names or any(name.startswith("pyarrow.") for name in names)


def is_service(kind: type) -> bool:
    return not {"socket.socket", "multiprocessing.BaseProxy"}.isdisjoint(names_of(kind))


def _frame(frame: Any) -> object:
    blocks = [(block.values, block.mgr_locs.as_array) for block in frame._mgr.blocks]
    return blocks, frame._mgr.axes, attributes_of(frame).get("_name"), frame.attrs


def object_columns_of(table: Any) -> list[np.ndarray]:
    """Empty unless it is a data frame or a series."""
    blocks = table._mgr.blocks if "pandas.NDFrame" in names_of(type(table)) else ()
    return [one for b in blocks if b.dtype == object for one in np.atleast_2d(b.values)]


def _column(array: Any) -> object:
    parts = ("_ndarray", "_pa_array", "_data", "_mask", "_sparse_values", "_left", "_right")
    return [getattr(array, name, None) for name in parts], getattr(array, "categories", None)


def _tokenizer(tokenizer: Any) -> object:
    """Its pickle holds the whole vocabulary, which only grows."""
    stages = tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.post_processor
    return (
        [None if stage is None else _stage(stage) for stage in stages],
        (tokenizer.truncation, tokenizer.padding, getattr(tokenizer, "encode_special_tokens", 0)),
        (tokenizer.get_vocab_size(False), len(tokenizer.get_added_tokens_decoder())),
        (type(tokenizer.model).__name__, getattr(tokenizer.model, "dropout", None)),
    )


def _stage(stage: Any) -> object:
    """A pickle of a post-processor lists its tokens in another order each time."""
    return sorted(stage.__getstate__()) if "Processing" in type(stage).__name__ else repr(stage)


def _image(image: Any) -> object:
    if getattr(image, "tile", None):  # looking at its pixels would load them
        return image.mode, image.size, image.filename, image.tell()
    return image.mode, image.size, image.getpalette(None), image.tobytes(), image.info


def _hdf5(member: Any) -> object:
    if member and member.file.mode != "r":
        raise ValueError("it is open for writing")
    return member.name if member else None


_VIEWS: dict[str, Callable[[Any], object]] = {
    "pandas.NDFrame": _frame,
    "pandas.ExtensionArray": _column,
    "tokenizers.Tokenizer": _tokenizer,
    "sentencepiece.SentencePieceProcessor": lambda model: model.get_piece_size(),
    "datasets.MemoryMappedTable": lambda table: (table.path, len(table.replays)),
    "PIL.Image": _image,
    "PIL.FreeTypeFont": lambda font: (font.size, font.getname(), font.getlength("Weight")),
    "cv2.CLAHE": lambda clahe: (clahe.getClipLimit(), clahe.getTilesGridSize()),
    "h5py.HLObject": _hdf5,
    "sqlite3.Connection": lambda database: database.total_changes,
    "sqlite3.Cursor": lambda cursor: cursor.connection.total_changes,
    "builtins.Environment": lambda lmdb: lmdb.info()["last_txnid"],
    "builtins.Transaction": lambda lmdb: lmdb.id(),
    "_io.BytesIO": io.BytesIO.getvalue,
    "_io.StringIO": io.StringIO.getvalue,
    "_contextvars.ContextVar": lambda variable: variable.get(None),
    "threading.Event": lambda event: event.is_set(),
    "multiprocessing.Event": lambda event: not event._flag._semlock._is_zero(),
    "os._Environ": lambda environment: environment._data,
}


def _database_files(database: Any) -> list[str]:
    paths = [row[2] for row in database.execute("pragma database_list").fetchall() if row[2]]
    return [path + ending for path in paths for ending in ("", "-wal")]


_FILES: dict[str, Callable[[Any], list[str]]] = {
    "datasets.MemoryMappedTable": lambda table: [table.path],
    "h5py.HLObject": lambda member: [member.file.filename] if member else [],
    "sqlite3.Connection": _database_files,
    "sqlite3.Cursor": lambda cursor: _database_files(cursor.connection),
    "builtins.Environment": lambda lmdb: [lmdb.path(), os.path.join(lmdb.path(), "data.mdb")],
}


def view_of(kind: type) -> Callable[[Any], object] | None:
    """Gives all that matters of such an object, far sooner than its pickle would."""
    return next((_VIEWS[name] for name in names_of(kind) if name in _VIEWS), None)


def files_of(value: object) -> list[str]:
    """That it holds open."""
    return next((_FILES[name](value) for name in names_of(type(value)) if name in _FILES), [])


def draws_unseedably(value: Any, words: set[str]) -> bool:
    """Whether it samples from a generator that nobody can seed. `words` are the reading code's."""
    names = names_of(type(value))
    if "tokenizers.Tokenizer" in names:
        return any(getattr(value.model, name, None) for name in ("dropout", "alpha"))
    if "sentencepiece.SentencePieceProcessor" in names:
        is_named = _SAMPLING & words or any(word.startswith("sample_encode") for word in words)
        return bool(is_named or getattr(value, "_enable_sampling", False))
    return False
