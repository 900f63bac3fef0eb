"""Lets this Python's CUDA build of PyTorch load without NVIDIA's libraries.

It writes a stub of each library into the folder where PyTorch looks for NVIDIA's wheels. A stub
has the symbols that PyTorch imports, at the versions that it asks for. Each stub is an ELF
auxiliary filter on `libcuda.so.1`, so the loader takes a function from the driver double whenever
the double has it. The stub's own functions are what is left:

- Those of the CUDA runtime, the driver and NCCL fail, so that a gap in the double is noticed.
- Those of cuBLAS and the other math libraries succeed and compute nothing, like PyTorch's kernels.
"""

import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

PACKAGES = Path(sysconfig.get_path("platlib"))
STUBS = PACKAGES / "nvidia/cu13/lib"
# `over-double` supplies these two.
DOUBLE = ("libcuda.so.1", "libnccl.so.2")
NVIDIA_LIBRARY = re.compile(r"lib(cu|nv|nccl)")
NVIDIA_SYMBOL = re.compile(r"cu[A-Z]|cusparseLt|p?nccl[A-Z]")
CUDA_ERROR_NOT_SUPPORTED = 801
NCCL_INVALID_USAGE = 5


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def status_of(symbol: str) -> int:
    if re.match(r"p?nccl", symbol):
        return NCCL_INVALID_USAGE
    return CUDA_ERROR_NOT_SUPPORTED if re.match(r"_*cuda|cu[A-Z]", symbol) else 0


def write_stub(library: str, version: str | None, symbols: set[str]) -> None:
    source = "".join(f"int {name}(void) {{ return {status_of(name)}; }}\n" for name in symbols)
    with tempfile.NamedTemporaryFile("w") as script:
        script.write(f"{version or ''} {{ global: *; }};")
        script.flush()
        linker = f"-Wl,-soname={library},--auxiliary={DOUBLE[0]},--version-script={script.name}"
        command = ["cc", "-shared", "-fPIC", "-xc", "-", linker, "-o", str(STUBS / library)]
        subprocess.run(command, input=source, text=True, check=True)


def main() -> None:
    binaries = sorted(PACKAGES.glob("torch/lib/*.so"))
    headers = output("objdump", "--private-headers", *binaries)
    needed = set(filter(NVIDIA_LIBRARY.match, re.findall(r"NEEDED +(\S+)", headers)))
    versions = dict(re.findall(r"required from (\S+):\n.* (\S+)\n", headers))
    imports = re.findall(r" U (\w+)@?(\S*)", output("nm", "--dynamic", "-u", *binaries))

    STUBS.mkdir(parents=True, exist_ok=True)
    for library in needed.difference(DOUBLE):
        version = versions.get(library)
        symbols = {name for name, wanted in imports if wanted == version}
        if library.startswith("libcudart."):
            # A symbol with no version names no library, and everything loads this one.
            symbols |= {
                name for name, wanted in imports if not wanted and NVIDIA_SYMBOL.match(name)
            }
        write_stub(library, version, symbols)


if __name__ == "__main__":
    main()
