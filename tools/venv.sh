#!/usr/bin/env bash
# Makes .venv, with the Python linters and, if asked, the peers. Training needs neither.
# Usage: tools/venv.sh [peer]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

[[ -x .venv/bin/pip ]] || python3 -m venv .venv
install() { .venv/bin/pip install --quiet --disable-pip-version-check --no-compile "$@"; }

# The scripts in the folders of tools/ import the modules that lie in tools/ itself.
echo "$PWD/tools" >"$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/deeppipe.pth"

install ruff==0.17.8 mypy==2.5.0
[[ ${1:-} == peer ]] || exit 0

install numpy safetensors sentencepiece sacrebleu sacremoses tensorboard
install transformers==5.27.1 ctranslate2==4.9.5 pyarrow
# The toolkit's own disassembler is often not installed.
install --no-deps nvidia-cuda-cuobjdump==13.5.76 nvidia-cuda-nvdisasm==13.5.76
# Only its plain version of attention residuals is used.
install --no-deps fla-core==0.6.2 einops
# torchscale pins old versions of libraries that tools/peer.py does without.
install --no-deps torchscale==0.3.0
# PyPI's own build brings 3 GB of CUDA libraries. A CPU build is used if pip's indexes have one.
install 'torch==2.10.0+cpu' 2>/dev/null || install 'torch==2.10.0'
install lm_eval==0.4.13 accelerate
