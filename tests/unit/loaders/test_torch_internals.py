"""The private names of torch that the package uses: they exist, and one module holds them all."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[3] / "autotune"
INTERNALS = PACKAGE / "loaders" / "torch_internals.py"
# By the module of torch that defines them.
NAMES = {
    "utils.data.dataloader": "_index_sampler _iterator _get_iterator __multiprocessing_context"
    " _reset _workers _shutdown_workers _worker_pids_set _auto_collation _shutdown"
    " _MultiProcessingDataLoaderIter _get_data _try_get_data _pin_memory _pin_memory_thread"
    " _timeout _dataset_fetcher _BaseDataLoaderIter _DatasetKind _worker_result_queue"
    " _index_queues",
    "utils.data._utils.signal_handling": "_remove_worker_pids _SIGCHLD_handler_set"
    " _set_SIGCHLD_handler _set_worker_pids",
    "utils.data._utils.fetch": "_MapDatasetFetcher _IterableDatasetFetcher fetch",
    "utils.data._utils.worker": "_worker_info WorkerInfo _worker_loop _ResumeIteration"
    " _generate_state",
    "utils.data._utils.pin_memory": "pin_memory _pin_memory_loop",
    "_dynamo.eval_frame": "_torchdynamo_orig_callable",
    "overrides": "_version",
    "_tensor_str": "_values _indices",
    "utils._pytree": "tree_map",
    "nn.modules.module": "_parameters _buffers _modules _forward_hooks _forward_pre_hooks"
    " _global_forward_hooks _global_forward_pre_hooks",
    "distributed.distributed_c10d": "_get_default_store",
    "distributed.fsdp._fully_shard._fully_shard": "_get_fsdp_state _fsdp_param_group",
    "distributed.fsdp._fully_shard._fsdp_param_group": "_partial_reduce_output",
    "distributed.fsdp._fully_shard._fsdp_param": "_unsharded_param",
    "distributed.tensor._api": "_local_tensor",
    "nn.parallel.distributed": "_static_graph_delay_allreduce_enqueued _reset_state",
    "utils.backend_registration": "_C _get_privateuse1_backend_name",
}
LISTED = [(f"torch.{module}", name) for module, names in NAMES.items() for name in names.split()]
ONLY_IN_NEWER = ("_fsdp_param_groups",)
# Of Python's own library, Pillow and torchvision.
NOT_TORCH = (
    "_exit _getframe _replace _config _children _finalizer_registry _run_after_forkers _inst _rand"
    " _lru_list_elem _value_"
    " _lru_cache_wrapper _inheriting _resource_tracker _forkserver _preload_modules _abc _io"
    " _fd _on_queue_feeder_error _urandom _b_needsfree_ _flag _semlock _is_zero _ncallbacks"
    " _bootstrap _find_and_load _persist_opener"
    " _recv _reader _name_ _mask _im _fp _ATTR _FAST _audit _opening"
    " _new _exclusive_fp _close_exclusive_fp_after_loading _text _get_params _transform"
    " _type_conversion _deprecated _misc"
)


def private_names(file):
    """Attributes of other objects than `self`, imports, and strings that name an attribute."""
    for node in ast.walk(ast.parse(file.read_text())):
        words = []
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            words = [node.attr]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words = [node.value]
        elif isinstance(node, ast.keyword):
            words = [node.arg or ""]
        elif isinstance(node, ast.ImportFrom):
            words = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Import):
            words = [part for alias in node.names for part in alias.name.split(".")]
        yield from (word for word in words if re.fullmatch(r"_[A-Za-z]\w*", word))


@pytest.mark.parametrize(("module", "name"), LISTED)
def test_this_torch_has(module, name):
    source = inspect.getsource(importlib.import_module(module))
    assert re.search(rf"\b{name}\b", source), f"{module} has dropped {name}: see {INTERNALS.name}"


def test_the_list_is_complete():
    used = {name.removeprefix("_DataLoader") for name in private_names(INTERNALS)}
    assert used - {"_utils", "_pytree", *ONLY_IN_NEWER, *NOT_TORCH.split()} <= {
        name for _, name in LISTED
    }


def test_no_other_module_uses_any():
    files = set(PACKAGE.rglob("*.py")) - {INTERNALS, PACKAGE / "state" / "libraries.py"}
    source = "".join(file.read_text() for file in files)
    ours = set(re.findall(r"(?:self\.|def |class |class \w+\()(_\w+)", source)) - {
        name for _, name in LISTED
    }
    used = {name for file in files for name in private_names(file)}
    assert {
        name for name in used - ours - set(NOT_TORCH.split()) if not name.startswith("_autotune")
    } == set()
