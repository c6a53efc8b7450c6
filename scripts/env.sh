# shellcheck shell=bash
# Sourced by the other scripts: where tools live, how to install them, and a PATH that includes them.

# A value without the spaces and quotes round it, as the build reads it.
tidy() { sed -E "s/^[[:space:]\"']+|[[:space:]\"']+\$//g" <<<"$1"; }

cache=$(tidy "${ROUNDEL_CACHE_DIR:-}")
if [[ ${XDG_CACHE_HOME:-} == /* ]]; then
    cache=${cache:-$XDG_CACHE_HOME/roundel}
else
    cache=${cache:-$HOME/.cache/roundel}
fi
if [[ $cache != /* ]]; then
    echo "ROUNDEL_CACHE_DIR must be an absolute path, not \`$cache\`" >&2
    exit 1
fi

has() { command -v "$1" >/dev/null; }

wants_no_ptx() { [[ $(tidy "${ROUNDEL_PTX_TARGETS:-}") == [Nn][Oo][Nn][Ee] ]]; }

say() { echo "${0##*/}: $*" >&2; }

# Offline, rustup and conda can wait for ever.
within() {
    if has timeout; then timeout --foreground "$@"; else "${@:2}"; fi
}

# conda_install PREFIX [OPTIONS] PACKAGE
conda_install() {
    local prefix=$1 tool action
    shift
    for tool in micromamba mamba conda; do
        has "$tool" || continue
        if [[ -f $prefix/conda-meta/history ]]; then action=install; else action=create; fi
        say "installing ${*: -1} from conda-forge into $prefix"
        within 900 "$tool" "$action" --yes --quiet --prefix "$prefix" \
            --override-channels --channel conda-forge "$@" >&2 && return
    done
    return 1
}

# Puts a file of distilbert/distilgpt2 in the cache folder, unless it is there.
download_distilgpt2() {
    local file=$cache/distilgpt2/$1
    [[ ! -f $file ]] || return 0
    say "downloading $1 of distilbert/distilgpt2 to $file"
    curl --fail --silent --show-error --location --retry 3 --speed-limit 1024 --speed-time 120 --create-dirs \
        --output "$file.part" "https://huggingface.co/distilbert/distilgpt2/resolve/main/$1"
    mv "$file.part" "$file"
}

# Succeeds if cargo runs and rustc is as new as the workspace asks.
rust_is_usable() {
    local version
    cargo --version >/dev/null 2>&1 && version=$(rust_version) &&
        printf '%s\n' "$minimum_rust" "$version" | sort -C -V
}

rust_version() { "${RUSTC:-rustc}" -vV 2>/dev/null | sed -n 's/^release: //p' | grep .; }

# Prefers the user's own Rust to one that scripts/setup installed.
select_rust() {
    has cargo || PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
    rust_is_usable && return
    if [[ -x $cache/rust/bin/cargo ]]; then
        PATH=$cache/rust/bin:$PATH
        # It comes with a C compiler to link with, under a longer name.
        has cc || export "CARGO_TARGET_$(uname -m | tr '[:lower:]' '[:upper:]')_UNKNOWN_LINUX_GNU_LINKER=$conda_cc"
    elif has rustup && rustup toolchain list 2>/dev/null | grep "^$minimum_rust" >/dev/null; then
        export RUSTUP_TOOLCHAIN=$minimum_rust.0
    fi
    rust_is_usable
}

conda_cc=$(uname -m)-conda-linux-gnu-cc
minimum_rust=$(sed -n 's/^rust-version = "\([0-9]*\.[0-9]*\).*/\1/p' Cargo.toml)
select_rust || true
