#!/usr/bin/env bash
# Prints the folder of something that the tests on real model servers need, and first installs it if it is not there.
# Usage: install.sh client|model|vllm|nixl|sglang
#
# Everything goes to $USHER_TOOLS (default: .tools in the checkout): 0.5 GB for the first two, and 3 GB for each engine.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
tools=${USHER_TOOLS:-$here/../../../.tools}

client() {
  python3 -m venv "$1"
  "$1/bin/pip" install --quiet --no-compile openai anthropic huggingface_hub gguf==0.19.0 py-rattler==0.30.0
}

model() {
  local python
  python=$("$here/install.sh" client)/bin/python
  HF_HUB_DISABLE_TELEMETRY=1 "$python" "$here/fetch_model.py" "$1"
}

# Installs an engine's official wheel on conda-forge's build of torch for CPUs. Of the packages that it asks for, those
# that match a pattern are left out. Usage: engine FOLDER PATTERN NAME==VERSION [PACKAGES WITHOUT THEIR DEPENDENCIES...]
engine() {
  local python
  python=$("$here/install.sh" client)/bin/python
  RATTLER_CACHE_DIR=$tools/cache "$python" "$here/../../conda_install.py" "$1" python=3.13 'pytorch ==2.14.1 cpu*' pip
  local install=("$1/bin/python" -m pip install --quiet --no-compile)
  "${install[@]}" --no-deps "${@:3}"
  "$1/bin/python" -c 'import sys, importlib.metadata as it; print(*it.requires(sys.argv[1]), sep="\n")' "${3%%=*}" |
    grep -Eiv "extra ==|^($2|$gpu_only|xgrammar|compressed-tensors)" >"$1/requirements.txt"
  "${install[@]}" --no-warn-conflicts --requirement "$1/requirements.txt" loguru
}
gpu_only='torch|nvidia|numba|flash|tilelang|quack|humming'

vllm() {
  engine "$1" 'pynv|nvtx|tokenspeed|fastsafetensors|instanttensor' vllm==0.35.0 xgrammar==0.2.9 compressed-tensors==0.20.1
}

sglang() {
  engine "$1" 'nvshmem|cuda|sgl|kernels|timm|outlines|datasets|modelscope|smg|py-spy|tml|deepseek' \
    sglang==0.5.23 xgrammar==0.2.7 compressed-tensors==0.18.0 torchvision==0.29.1
  "$1/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts dill triton
  # Importing torchvision would register operators that need CUDA.
  for module in "$1"/lib/python3*/site-packages/torchvision/_{meta,autograd}_registrations.py; do : >"$module"; done
}

# To be put on vLLM's PYTHONPATH. It must be loaded before torch, whose own protobuf library would crash it.
nixl() {
  "$("$here/install.sh" vllm)/bin/python" -m pip install --quiet --no-compile --no-deps --target "$1" nixl==1.5.1 nixl-cu12==1.5.1
  echo 'import nixl_cu12._bindings' >"$1/sitecustomize.py"
}

case ${1:-} in
  client) folder=$tools/engines-client-2 ;;
  model) folder=$tools/smollm2-135m-instruct ;;
  vllm) folder=$tools/vllm-0.35.0 ;;
  sglang) folder=$tools/sglang-0.5.23 ;;
  nixl) folder=$tools/nixl-1.5.1 ;;
  *)
    echo "usage: install.sh client|model|vllm|nixl|sglang" >&2
    exit 2
    ;;
esac

mkdir -p "$tools"
exec 9>"$folder.lock"
flock 9
if [[ ! -e $folder/.complete ]]; then
  echo "Installing ${folder##*/}" >&2
  rm -rf "$folder"
  "$1" "$folder" >&2
  touch "$folder/.complete"
fi
echo "$folder"
