"""Packs vLLM without its compiled kernels, for a GPU machine that can fetch nothing.

That machine has Python 3.12 on x86-64, with torch, transformers, Triton and pytest.
"""

import io
import subprocess
import sys
import tarfile
from importlib.metadata import distribution
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
FOR_VLLM = """
    annotated-types apache-tvm-ffi astor blake3 cachetools cbor2 compressed-tensors depyf dill
    fastapi httpcore2 httpx2 jiter loguru msgspec openai oss-harmony partial-json-parser
    pybase64 pydantic pydantic-core pydantic-extra-types python-multipart pyzmq setproctitle
    sniffio starlette truststore typing-extensions typing-inspection xgrammar
"""
FOR_THE_MESH = """
    cffi googleapis-common-protos grpcio grpcio-health-checking grpcio-reflection llguidance
    protobuf pycparser silero-vad soundfile soxr
"""
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 36))]
# In place of the compiled libraries that vLLM insists on importing.
STAND_INS = {
    "vllm/_C_stable_libtorch.py": b"import vllm_gpu_kernels\n",
    "vllm/_moe_C_stable_libtorch.py": b"",
    "vllm/vllm_flash_attn/_vllm_fa2_C.py": b"",
}


def download_wheels(folder):
    for old in folder.glob("*.whl"):  # Two versions of one package would not install.
        old.unlink()
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    target = ["--python-version=3.12", *(f"--platform={each}" for each in PLATFORMS)]
    options = ["--no-deps", "--only-binary=:all:", "-c", ROOT / "constraints.txt", "-d", folder]
    subprocess.run([*pip, *target, *options, *(FOR_VLLM + FOR_THE_MESH).split()], check=True)


def pack_vllm(path):
    with tarfile.open(path, "w:xz", preset=3, dereference=True) as archive:
        for file in distribution("vllm").files:
            is_source = file.parts[0] == "vllm" and file.suffix in (".py", ".json")
            if "deep_gemm" in file.parts:  # Without its library it only fills the log.
                continue
            if is_source or file.name in ("METADATA", "entry_points.txt", "LICENSE"):
                archive.add(file.locate(), str(file))
        for name, text in STAND_INS.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text))


def main(name):
    folder = Path(name).resolve()
    if folder.is_relative_to(ROOT):
        sys.exit(f"{folder} is inside the checkout, which holds nothing fetched")
    folder.mkdir(parents=True, exist_ok=True)
    download_wheels(folder)
    pack_vllm(folder / "vllm.tar.xz")
    print(f"{folder}: {sum(each.stat().st_size for each in folder.iterdir()) / 1e6:.1f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
