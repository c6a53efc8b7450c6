# shellcheck shell=bash
# Sourced after scripts/env.sh: what the guest needs from Debian.

# They are unpacked, not installed: installing QEMU can remove a newer qemu-utils, and a kernel would be booted.
qemu=$cache/guest/qemu
kernel=$cache/guest/kernel

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

update_lists() {
    [[ -n ${lists_are_fresh:-} ]] || as_root apt-get -qq update
    lists_are_fresh=1
}

# apt_install PACKAGE...
apt_install() {
    local package missing=()
    has apt-get || { say "this needs Debian, for $*" && exit 125; }
    for package; do
        [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "installing ${missing[*]}"
    update_lists
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --yes --no-install-recommends "${missing[@]}" >/dev/null
}

unpack_qemu() {
    local archive
    mkdir -p "$qemu/archives/partial"
    # With an empty status file apt fetches every library, whatever versions this machine has.
    : >"$qemu/status"
    apt-get -qq install --yes --download-only --no-install-recommends -o Debug::NoLocking=1 \
        -o Dir::State::status="$qemu/status" -o Dir::Cache::archives="$qemu/archives" -o Dir::Cache::pkgcache= \
        qemu-system-x86
    for archive in "$qemu"/archives/*.deb; do
        # The C library must match this machine's loader.
        [[ ${archive##*/} == libc6_* ]] || dpkg --extract "$archive" "$qemu"
    done
    rm -r "$qemu/archives"
}

# add_module NAME: lists it after those that it depends on. One that is built in has no file.
add_module() {
    local file dependency copy=root/modules/$1.ko
    file=$(find package -name "${1//[-_]/[-_]}.ko*" -print -quit)
    [[ -n $file && ! -e $copy ]] || return 0
    xz --decompress --stdout --force "$file" >"$copy"
    for dependency in $(tr '\0' '\n' <"$copy" | sed -n 's/^depends=//p' | tr ,- ' _'); do
        add_module "$dependency"
    done
    echo "$1" >>root/modules/order
}

unpack_kernel() (
    mkdir -p "$kernel"/root/{bin,dev,host,modules,run}
    cd "$kernel"
    # Debian 12 has Linux 6.12 under a name of its own, and Debian 13 has it by default.
    image=$(apt-cache depends linux-image-6.12-amd64 linux-image-amd64 2>/dev/null |
        awk '/Depends: linux-image/ { print $2 }' | sort --version-sort | tail -n 1)
    apt-get -qq download "$image" busybox-static
    for archive in *.deb; do dpkg --extract "$archive" package; done
    cp package/boot/vmlinuz-* vmlinuz
    cp "$(find package -type f -path '*/bin/busybox')" root/bin
    for module in virtio_pci 9pnet_virtio 9p veth crc32_generic rdma_rxe; do add_module $module; done
    (cd root && find . | cpio --create --format newc --quiet) >modules.cpio
    rm -r package root ./*.deb
)

install_guest() {
    local part
    mkdir -p "$cache/guest"
    # Two runs at once would unpack over each other.
    exec 9>"$cache/guest/lock"
    flock 9
    apt_install cpio ibverbs-providers iproute2 xz-utils
    for part in qemu kernel; do
        [[ ! -e ${!part}/complete ]] || continue
        say "unpacking Debian's $part into ${!part}"
        update_lists
        rm -rf "${!part}"
        "unpack_$part" >&2
        touch "${!part}/complete"
    done
    exec 9>&-
}
