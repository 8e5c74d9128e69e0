# shellcheck shell=bash
# An emulated Arm machine with Debian's kernel. qemu-user will not do: it lacks system calls and
# socket options that the embedded device uses.
# shellcheck source=ci/lib/kernel.sh
. "$CI_DIR/lib/kernel.sh"

ARM_DIR=$GUEST_CACHE/arm64

# apt gets package lists of its own, so this machine gains no second architecture.
build_arm_system() {
  local package release
  mkdir -p lists/partial
  cat >apt.conf <<END
APT::Architecture "arm64"; APT::Architectures { "arm64"; };
Dir::State::lists "$PWD/lists"; Dir::State::status "/dev/null"; Dir::Cache "$PWD"; APT::Sandbox::User "root";
END
  export APT_CONFIG=$PWD/apt.conf
  update_package_lists
  package=$(apt-cache depends linux-image-6.12-arm64 | grep -oP '^ +Depends: \Klinux-image-.*')
  release=${package#linux-image-}
  unpack_packages image "$package"
  unpack_packages out/root busybox-static libc6 libgcc-s1
  [[ -d image/lib/modules ]] || mv image/usr/lib image
  depmod -b image "$release"
  mv "image/boot/vmlinuz-$release" out/vmlinuz
  mkdir out/root/modules
  modprobe -C /dev/null -d image -S "$release" --show-depends --all virtio_mmio 9pnet_virtio 9p |
    awk '$1 == "insmod" && !seen[$2]++ { print $2, NR + 10 }' |
    while read -r file order; do xz -dcf "$file" >"out/root/modules/$order.ko"; done
}

# on_arm FOLDER <SCRIPT: boots, runs the script with that folder shared, and fails if the script does.
# Its output goes through a pipe, as a terminal would get colours.
on_arm() {
  local work
  cached "$ARM_DIR" build_arm_system
  work=$(mktemp -d "$CI_SCRATCH/arm.XXXXXX")
  cp -a "$ARM_DIR/root" "$work"
  cat >"$work/root/script"
  cat >"$work/root/init" <<END
#!/bin/busybox sh
/bin/busybox mkdir -p /proc /sys /dev /tmp /etc /sbin /usr/bin /usr/sbin
/bin/busybox mount -t proc proc /proc && /bin/busybox --install -s
mount -t sysfs sysfs /sys && mount -t devtmpfs dev /dev && mount -t tmpfs tmp /tmp
for module in /modules/*; do insmod \$module; done
mkdir -p ${1@Q} && mount -t 9p -o trans=virtio,msize=512000,cache=loose shared ${1@Q}
printf '127.0.0.1 localhost\n::1 localhost\n' >/etc/hosts
ip link set lo up
export PATH=/bin:/sbin:/usr/bin:/usr/sbin
{ sh /script </dev/null; echo "the script's status is \$?"; } 2>&1 | cat
poweroff -f
END
  chmod 755 "$work/root" "$work/root/init"
  (cd "$work/root" && find . | cpio --quiet -o -H newc -R 0:0) >"$work/initramfs"
  qemu-system-aarch64 -nodefaults -no-user-config -no-reboot -display none -serial stdio \
    -machine virt -cpu neoverse-n1 -smp 2 -m 4096 -kernel "$ARM_DIR/vmlinuz" -initrd "$work/initramfs" \
    -append 'console=ttyAMA0 quiet panic=-1 mitigations=off cryptomgr.notests nowatchdog' \
    -fsdev "local,id=shared,path=${1//,/,,},security_model=none" \
    -device virtio-9p-device,fsdev=shared,mount_tag=shared </dev/null | sed -u 's/\r$//' | tee "$work/console"
  grep -qx "the script's status is 0" "$work/console"
}
