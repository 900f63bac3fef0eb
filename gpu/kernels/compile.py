"""Print kernels.cu as PTX, compiled by the NVRTC library whose path is the only argument."""

import ctypes
import sys
from pathlib import Path

# The oldest architecture that we support; the driver compiles PTX on for newer ones.
OPTIONS = [b"--gpu-architecture=compute_70", b"--fmad=false"]


def output(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, kind: str) -> str:
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{kind}"](program, text)
    return text.value.decode()


def main() -> None:
    nvrtc, program = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
    source = Path(__file__).with_name("kernels.cu").read_bytes()
    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    failed = nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    failed = failed or nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options)
    log = output(nvrtc, program, "ProgramLog")
    if failed or log:
        sys.exit(log or f"NVRTC failed with code {failed}")
    sys.stdout.write(output(nvrtc, program, "PTX"))


if __name__ == "__main__":
    main()
