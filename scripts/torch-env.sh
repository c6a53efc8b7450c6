# shellcheck shell=bash
# Sourced after env.sh: builds the wheel, and installs it in a fresh environment over conda-forge's CPU build of PyTorch.
# Sets `work`, a folder that is removed on exit, and `python`.

has_recent_pytorch() {
    local version
    version=$("$cache/pytorch/bin/python" -c 'import importlib.metadata as m; print(m.version("torch"))' 2>/dev/null) &&
        printf '%s\n' 2.14 "$version" | sort -C -V
}

has_recent_pytorch || conda_install "$cache/pytorch" 'pytorch-cpu>=2.14' || {
    say "cannot install PyTorch from conda-forge: this needs micromamba, mamba or conda"
    exit 1
}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$cache/pytorch/bin/python" -m venv --system-site-packages "$work/env"
python=$work/env/bin/python

export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target}
MATURIN_PEP517_ARGS=--locked "$python" -m pip wheel --quiet --no-deps --wheel-dir "$work" ./host/python
"$python" -m pip install --quiet "$work"/roundel-*.whl
