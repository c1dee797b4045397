"""Whether something that a script does before an import would have changed that import. Pure."""

import fnmatch
from collections.abc import Iterable

from forgelaunch.warm.prelude import Change
from forgelaunch.warm.recording import Record
from forgelaunch.warm.syntax import ANY_VARIABLE

# What native code reads cannot be recorded. These are the prefixes of what torch's and its libraries' does on loading.
READ_BY_NATIVE_CODE = (
    *(
        "OMP_",
        "GOMP_",
        "KMP_",
        "MKL_",
        "OPENBLAS_",
        "NUMEXPR_",
        "NPY_",
        "DNNL_",
        "ONEDNN_",
        "ATEN_",
        "ARROW_",
        "TF_CPP_",
    ),
    *("TORCH_CPP_LOG_LEVEL", "TORCH_DISTRIBUTED_DEBUG", "TORCH_SHOW_CPP_STACKTRACES", "PYTORCH_JIT", "KINETO_"),
    *("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"),
    *("TORCH_BLAS_PREFER_", "TORCH_LINALG_PREFER_", "TORCH_ROCM_FA_PREFER_CK", "GLOG_"),
)


def find(changes: Iterable[Change], record: Record, module: str, *, has_native_code: bool) -> str:
    """Why `module` must be imported after the `changes`, in words that follow "because". Empty if it need not."""
    prefixes = dict.fromkeys(READ_BY_NATIVE_CODE if has_native_code else (), module) | record.scanned
    names = dict.fromkeys(record.written, module) | record.read
    for change in changes:
        start, wildcard, _ = change.variable.partition(ANY_VARIABLE)
        readers = [reader for name, reader in names.items() if fnmatch.fnmatchcase(name, change.variable)]
        for prefix, reader in prefixes.items():
            if start.upper().startswith(prefix) or (wildcard and prefix.startswith(start)):
                readers.append(reader)
        if readers and wildcard:
            return f"{change.file} sets variables by computed names, and {readers[0]} reads some when it is imported"
        if readers:
            return f"{change.file} sets {change.variable}, which {readers[0]} reads when it is imported"
    return ""
