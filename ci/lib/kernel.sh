# shellcheck shell=bash
# The guest's kernel, siw module and initramfs, each built once into the user's cache folder.
# The kernel's packages are unpacked, never installed: that would rewrite the machine's boot files.

GUEST_CACHE=$(realpath -m -- "${RDMA_GUEST_CACHE:-$USER_CACHE/rdma-guest}")/v1
KERNEL_DIR=$GUEST_CACHE/kernel
BOOT_MODULES=(virtio_pci virtio_console 9pnet_virtio 9p overlay)

# unpack_packages FOLDER PACKAGE...
unpack_packages() {
  local folder=$1 archive
  shift
  download() { apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$@"; }
  download "$@" || { update_package_lists && download "$@"; } ||
    die "could not download $*; if Debian has replaced that kernel, remove $GUEST_CACHE"
  for archive in ./*.deb; do
    dpkg-deb -x "$archive" "$folder"
    rm "$archive"
  done
}

# Debian 12 has Linux 6.12 under a name of its own; later releases have it, or newer, by default.
kernel_package() {
  local meta
  for meta in linux-image-6.12-amd64 linux-image-amd64; do
    apt-cache depends "$meta" 2>/dev/null | grep -oP '^ +Depends: \Klinux-image-.*' && return
  done
}

build_kernel() {
  local package release
  package=$(kernel_package) || { update_package_lists && package=$(kernel_package); } ||
    die "apt offers no Debian kernel for amd64; run this on Debian, or in a Debian container"
  release=${package#linux-image-}
  echo "${0##*/}: fetching Linux $release into $GUEST_CACHE"
  unpack_packages image "$package"
  mkdir -p out/lib
  if [[ -d image/usr/lib/modules ]]; then mv image/usr/lib/modules out/lib; else mv image/lib/modules out/lib; fi
  depmod -b out "$release"
  echo "$release" >out/release
  unpack_vmlinux "image/boot/vmlinuz-$release" >out/vmlinux
}

# An emulated processor takes seconds to decompress the kernel, so QEMU gets the ELF file inside.
# The offsets are those of setup_sects, payload_offset and payload_length in the x86 boot header.
unpack_vmlinux() {
  local sectors offset length decompress=xz
  sectors=$(od -An -tu1 -j 497 -N 1 "$1")
  read -r offset length < <(od -An -tu4 -j 584 -N 8 "$1")
  dd if="$1" of=payload iflag=skip_bytes,count_bytes bs=1M status=none \
    skip=$(((sectors + 1) * 512 + offset)) count=$((length - 4))
  [[ $(od -An -tx1 -N 2 payload) == ' fd 37' ]] || decompress=zstd
  "$decompress" -dc <payload
}

# Debian's kernels leave siw out.
build_siw() {
  local release series headers
  release=$(<"$KERNEL_DIR/release")
  series=$(cut -d. -f1,2 <<<"${release%%[-+]*}")
  echo "${0##*/}: building siw for Linux $release"
  mapfile -t headers < <(apt-cache depends "linux-headers-$release" |
    grep -oE 'linux-(headers-.*-common|kbuild-.*)$')
  unpack_packages root "linux-headers-$release" "${headers[@]}" "linux-source-$series"
  mkdir siw
  tar -xf "root/usr/src/linux-source-$series.tar.xz" -C siw --strip-components=5 \
    "linux-source-$series/drivers/infiniband/sw/siw"
  make -s -j"$(nproc)" -C root/usr/src/linux-headers-*-common \
    O="$PWD/root/usr/src/linux-headers-$release" M="$PWD/siw" \
    CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
  mv siw/siw.ko out
}

# build_initramfs MODULE...: each is a name, loaded after what it depends on, or a file.
build_initramfs() {
  local module file name
  mkdir -p root/modules
  cp /bin/busybox root
  cp "$CI_DIR/lib/guest-init" root/init
  for module; do
    if [[ $module == /* ]]; then
      echo "$module"
    else
      modprobe -C /dev/null -d "$KERNEL_DIR" -S "$(<"$KERNEL_DIR/release")" --show-depends "$module" |
        sed -n 's/^insmod \(.*[^ ]\) *$/\1/p'
    fi
  done >files
  while read -r file; do
    name=$(basename "$file" .xz)
    [[ ! -e root/modules/$name ]] || continue
    xz -dcf "$file" >"root/modules/$name"
    # Checking type information and signatures would take longer than the rest of the boot.
    objcopy --strip-debug --remove-section=.BTF "root/modules/$name"
    echo "$name" >>root/modules/order
  done <files
  (cd root && find . | cpio --quiet -o -H newc -R 0:0) >out/initramfs
}

# prepare_kernel DEVICE: fills the cache, and sets INITRAMFS.
prepare_kernel() {
  local modules=("${BOOT_MODULES[@]}" dummy virtio_net rdma_ucm) key
  [[ $HOSTTYPE == x86_64 ]] || die "the guest runs this machine's programs, and they must be for x86-64"
  need_packages qemu-system-x86 busybox-static cpio kmod xz-utils zstd binutils iproute2 \
    ibverbs-providers librdmacm1
  cached "$KERNEL_DIR" build_kernel
  if [[ $1 == siw ]]; then
    [[ -e $GUEST_CACHE/siw ]] || need_packages make gcc libelf1
    cached "$GUEST_CACHE/siw" build_siw
    # On demand, tcp_diag would take the emulator seconds to load, in the middle of a handshake.
    modules+=(crc32c_generic libcrc32c tcp_diag "$GUEST_CACHE/siw/siw.ko")
  else
    modules+=(crc32_generic rdma_rxe)
  fi
  key=$(cat "$CI_DIR"/lib/{guest-init,kernel.sh} "$KERNEL_DIR/release" | cksum)
  INITRAMFS=$GUEST_CACHE/initramfs-$1-${key% *}/initramfs
  cached "${INITRAMFS%/*}" build_initramfs "${modules[@]}"
}
