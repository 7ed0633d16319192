"""Rewrite the generated code, pages and alert rules, or check that they are current."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from scripts import alert_rules, api_reference, policy_schema

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"
API = ROOT / "libs" / "heliostat" / "api"
DOCS = ROOT / "docs"


def compile_protos(compiler: Path, *flags: str) -> None:
    sources = sorted(str(path.relative_to(PROTOS)) for path in PROTOS.rglob("*.proto"))
    command = [str(compiler), "-m", "grpc_tools.protoc", f"--proto_path={PROTOS}"]
    subprocess.run([*command, *flags, *sources], check=True)


def generate(compiler: Path, out: Path) -> Path:
    """Compile into `out`, and return the folder that holds the `heliostat.api` package."""
    api = out / "heliostat" / "api"
    api.mkdir(parents=True)
    plugins = Path(sys.executable).parent
    compile_protos(
        compiler,
        f"--plugin=protoc-gen-mypy={plugins / 'protoc-gen-mypy'}",
        f"--plugin=protoc-gen-mypy_grpc={plugins / 'protoc-gen-mypy_grpc'}",
        f"--python_out={out}",
        f"--grpc_python_out={out}",
        f"--mypy_out=quiet:{out}",
        f"--mypy_grpc_out=quiet:{out}",
        f"--descriptor_set_out={api / 'descriptors.binpb'}",
        "--include_imports",
    )
    # Only the stubs of Ray's services are kept. Their `_pb2` modules would put `ray.*` names in
    # the default descriptor pool, where they clash with Ray's own.
    for stub in (out / "ray").rglob("*_pb2_grpc.py*"):
        stub.rename(api / "ray" / "v1" / stub.name)
    for module in list(api.rglob("*_pb2_grpc.py")):
        if "Servicer" not in module.read_text():
            module.unlink()
            module.with_suffix(".pyi").unlink()
    for folder in [api, *(path for path in api.rglob("*") if path.is_dir())]:
        (folder / "__init__.py").write_text('"""Generated from `protos/` by `make generate`."""\n')
    return api


def pages(compiler: Path, scratch: Path) -> dict[Path, str]:
    # The descriptors that are shipped leave the comments out.
    commented = scratch / "commented.binpb"
    compile_protos(compiler, f"--descriptor_set_out={commented}", "--include_source_info")
    files = FileDescriptorSet.FromString(commented.read_bytes()).file
    manual = (DOCS / "configuration.md").read_text()
    return {
        DOCS / "api-reference.md": api_reference.render(files),
        DOCS / "policy.schema.json": policy_schema.render(manual),
        **alert_rules.render(ROOT / "deploy"),
    }


def contents(folder: Path) -> dict[Path, bytes]:
    return {
        path.relative_to(folder): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", type=Path, required=True, help="a Python with grpcio-tools")
    parser.add_argument("--check", action="store_true", help="change nothing; fail on a difference")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        fresh = generate(args.compiler, Path(scratch))
        if not args.check:
            shutil.copytree(fresh, API, dirs_exist_ok=True)
            for leftover in contents(API).keys() - contents(fresh).keys():
                (API / leftover).unlink()
        elif differing := contents(fresh).items() ^ contents(API).items():
            names = ", ".join(sorted({str(path) for path, _ in differing}))
            sys.exit(f"Generated code is stale ({names}). Run: make generate")
        for path, text in pages(args.compiler, Path(scratch)).items():
            if not args.check:
                path.write_text(text)
            elif not path.exists() or path.read_text() != text:
                sys.exit(f"{path.relative_to(ROOT)} is stale. Run: make generate")


if __name__ == "__main__":
    main()
